// Feeds the entry points arbitrary arguments in buffers of their true size. Each must compute or
// return an error. Chance alone would never get past the guards, so a call starts out valid, and
// the input then changes any of its counts, ranks, sizes and dtypes.
#include <dlfcn.h>
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "bindings/aot.h"

namespace {

// An argument is a dtype and a letter for each dimension. The dtype is t for the call's own, f for
// float32, i for int64 or b for bool; in capitals, the argument may be absent.
constexpr const char* kCalls[] = {
    "EmaUpdate fa tbc ta tbc f f1",
    "LarsUpdate f2 ta fbc ta tbc fa tbc f2 f f f f f f i fw",
    "LarsScale f1 tab tab f f f f f f f i tab fw",
    "ClipByGlobalNorm b2 ta fbc f ta fbc fw",
    "LayerNorm tabc Fc Tc f tabc",
    "ResidualLayerNorm tac tac Tc Fc f tac tac",
    "LayerNormGrad tac tac Tac Fc f tac fc fc fw",
    "Gelu tac Fc i tac",
    "GeluGrad tabc tabc i tabc",
    "BiasGeluGrad tac tac tc i tac fc fw",
    "AttentionBHSD ta2bd ta1cd ta1cd Bbc T21c F i ta2bd fa2b2",
    "AttentionSBHD tb1ad tc1ad tc1ad Bc Fab1 F i tb1ad fb1a2",
    "AttentionGradBSHD t1bad t1cad t1cad t1bad f1ba2 t1bad Bb1 Fabc F i t1bad t1cad t1cad fw",
    "AttentionGradBHSD ta2bd ta1cd ta1cd ta2bd fa2b2 ta2bd Bbc Tc F i ta2bd ta1cd ta1cd fw",
    "AttentionBiasGradBHSD ta2bd ta2cd ta2cd ta2bd fa2b2 ta2bd t2bc Bc F i t2bc",
    "AttentionBiasGradSBHD tb2ad tc2ad tc2ad tb2ad fb2a2 tb2ad fa1c Bbc F i fa1c"};

constexpr std::pair<const char*, int> kDtypes[] = {
    {"float32", 4}, {"float16", 2}, {"bfloat16", 2}, {"int64", 8},   {"bool", 1},      {"none", 0},
    {"int8", 1},    {"uint16", 2},  {"int32", 4},    {"float64", 8}, {"complex64", 8}, {"", 1}};
enum { kFloat32, kInt64 = 3, kBool, kNone };

struct Argument {
  int dtype;
  std::vector<int64_t> dims;

  // An empty or impossible tensor has none.
  double elements() const {
    double count = 1;
    for (int64_t dim : dims) count *= std::max<int64_t>(dim, 0);
    return count;
  }
};

std::vector<Argument> valid_call(std::istream& words, FuzzedDataProvider& input) {
  const int own = input.ConsumeIntegralInRange(0, 2);
  const auto size = [&](int most) {
    return input.ConsumeIntegralInRange(0, 7) == 7 ? 0 : input.ConsumeIntegralInRange(0, most);
  };
  const int64_t sizes[] = {size(3), size(140), size(200), size(70)};
  std::vector<Argument> args;
  for (std::string word; words >> word;) {
    const char kind = std::tolower(word[0]);
    Argument& arg = args.emplace_back();
    arg.dtype = kind == 't' ? own : kind == 'f' ? kFloat32 : kind == 'i' ? kInt64 : kBool;
    for (char c : word.substr(1))
      arg.dims.push_back(c == 'w' ? 20000 : c < 'a' ? c - '0' : sizes[c - 'a']);
    if (kind != word[0] && input.ConsumeBool()) arg = {kNone, {}};
  }
  return args;
}

void damage(std::vector<Argument>& args, FuzzedDataProvider& input) {
  const auto index = [&](size_t count) {
    return input.ConsumeIntegralInRange<size_t>(0, count - 1);
  };
  const auto size = [&] {
    return input.ConsumeBool() ? INT64_MAX >> input.ConsumeIntegralInRange(0, 63)
                               : input.ConsumeIntegralInRange(-2, 9);
  };
  const size_t at = index(args.size());
  std::vector<int64_t>& dims = args[at].dims;
  switch (index(10)) {
    case 0:
      args[at].dtype = index(std::size(kDtypes));
      break;
    case 1:
      dims.insert(dims.begin() + index(dims.size() + 1), size());
      break;
    case 2:
      if (!dims.empty()) dims.pop_back();
      break;
    case 3:
      args.erase(args.begin() + at);
      break;
    case 4:
      args.push_back(Argument(args[at]));
      break;
    default:  // Wherever it appears, so that the call may stay valid.
      if (dims.empty()) break;
      const int64_t before = dims[index(dims.size())], after = size();
      for (Argument& arg : args) std::replace(arg.dims.begin(), arg.dims.end(), before, after);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  std::istringstream words(input.PickValueInArray(kCalls));
  std::string kernel;
  words >> kernel;
  std::vector<Argument> args = valid_call(words, input);
  for (int n = input.ConsumeIntegralInRange(0, 4); n > 0 && !args.empty(); --n) damage(args, input);

  const std::string pattern = input.ConsumeRemainingBytesAsString() + '\0';
  std::vector<std::unique_ptr<char[]>> memory;
  std::vector<void*> params;
  std::vector<int> ranks;
  std::vector<int64_t*> shapes;
  std::vector<const char*> dtypes;
  for (Argument& arg : args) {
    // Attention's honest work is quadratic in the length, and would pass for a hang.
    const bool is_long =
        std::any_of(arg.dims.begin(), arg.dims.end(), [](int64_t d) { return d > 2000; });
    if (arg.elements() > 1e5 || (arg.dims.size() == 4 && is_long && arg.elements() > 0)) return 0;
    const size_t bytes = arg.elements() * kDtypes[arg.dtype].second;
    char* values = memory.emplace_back(new char[bytes]).get();
    for (size_t i = 0; i < bytes; i += pattern.size()) pattern.copy(values + i, bytes - i);
    params.push_back(arg.dtype == kNone ? nullptr : values);
    ranks.push_back(arg.dims.size());
    shapes.push_back(arg.dims.data());
    dtypes.push_back(kDtypes[arg.dtype].first);
  }
  const auto entry = reinterpret_cast<msf::AotEntry*>(dlsym(RTLD_DEFAULT, kernel.c_str()));
  const int status = entry(args.size(), params.data(), ranks.data(), shapes.data(), dtypes.data(),
                           nullptr, nullptr);
  if (status != msf::kOk && status != msf::kBadArgument) std::abort();
  return 0;
}
