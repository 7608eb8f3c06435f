// Feeds the entry points arbitrary arguments in buffers of their true size. Each must compute or
// return an error. Chance alone would never get past the guards, so a call starts out valid, and
// the input then changes any of its counts, ranks, sizes and dtypes.
#include <dlfcn.h>
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "core/aot.h"

namespace {

// test_fuzz.py writes calls.txt beside this program, from the catalog. A line is a kernel and its
// arguments. An argument is a dtype, "own" for the call's, and its sizes, with commas between them.
// A size after "=" is fixed.
const std::vector<std::string>& valid_calls() {
  static const std::vector<std::string> calls = [] {
    std::ifstream file(
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("calls.txt"));
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    if (lines.empty()) std::puts("calls.txt is missing: run test_fuzz.py first"), std::exit(1);
    return lines;
  }();
  return calls;
}

constexpr std::pair<const char*, int> kDtypes[] = {
    {"float32", 4},   {"float16", 2}, {"bfloat16", 2}, {"int64", 8}, {"bool", 1},
    {"none", 0},      {"int8", 1},    {"uint16", 2},   {"int32", 4}, {"float64", 8},
    {"complex64", 8}, {"", 1},        {"int16", 2},    {"uint8", 1}};
constexpr int kNone = 5;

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
  // Equal sizes stay equal, and a half stays one. 1 and 2 stay as they are, since they broadcast or
  // count heads.
  std::map<int64_t, int64_t> resized{{1, 1}, {2, 2}};
  const auto size = [&](int64_t sampled) {
    if (resized.count(2 * sampled)) resized.emplace(sampled, resized[2 * sampled] / 2);
    if (!resized.count(sampled)) {
      const bool is_empty = input.ConsumeIntegralInRange(0, 7) == 7;
      const int64_t most = std::min<int64_t>(2 * sampled, sampled > 1000 ? 40000 : 200);
      resized[sampled] = is_empty ? 0 : input.ConsumeIntegralInRange<int64_t>(0, most);
    }
    return resized[sampled];
  };
  std::vector<Argument> args;
  for (std::string word; words >> word;) {
    std::istringstream fields(word);
    std::string field;
    std::getline(fields, field, ',');
    const auto named = std::find_if(std::begin(kDtypes), std::end(kDtypes),
                                    [&](const auto& dtype) { return field == dtype.first; });
    Argument& arg = args.emplace_back();
    arg.dtype = field == "own" ? own : named - kDtypes;
    if (field != "own" && named == std::end(kDtypes)) std::abort();
    while (std::getline(fields, field, ',')) {
      arg.dims.push_back(field[0] == '=' ? std::stoll(field.substr(1)) : size(std::stoll(field)));
    }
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
  std::istringstream words(
      valid_calls()[input.ConsumeIntegralInRange<size_t>(0, valid_calls().size() - 1)]);
  std::string kernel;
  words >> kernel;
  // A window, a length and a mode would seldom all be in range by chance, and 1 always is.
  const bool has_ones = input.ConsumeBool();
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
    const std::string dtype = kDtypes[arg.dtype].first;
    if (has_ones && dtype == "int64") std::fill_n(reinterpret_cast<int64_t*>(values), bytes / 8, 1);
    if (has_ones && dtype == "int32") std::fill_n(reinterpret_cast<int32_t*>(values), bytes / 4, 1);
    params.push_back(arg.dtype == kNone ? nullptr : values);
    ranks.push_back(arg.dims.size());
    shapes.push_back(arg.dims.data());
    dtypes.push_back(kDtypes[arg.dtype].first);
  }
  const auto entry = reinterpret_cast<msf::AotEntry*>(dlsym(RTLD_DEFAULT, kernel.c_str()));
  const int status = entry(args.size(), params.data(), ranks.data(), shapes.data(), dtypes.data(),
                           nullptr, nullptr);
  if (status != msf::kOk && status != msf::kBadArgument) std::abort();
  static std::set<std::string> computed;
  if (status == msf::kOk && computed.insert(kernel).second)
    std::printf("Computed %s\n", kernel.c_str());
  return 0;
}
