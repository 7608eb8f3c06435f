// The entry points that ops.Custom calls: <Name> to run a kernel, <Name>InferShape for its outputs.
#include "bindings/aot.h"

#include <atomic>
#include <cstdio>
#include <new>
#include <string_view>
#include <utility>

#include "core/backend.h"

#define MSF_EXPORT extern "C" __attribute__((visibility("default")))

// MindSpore expects C-linkage functions that return a std::vector.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif

namespace msf {
namespace {

DType parse_dtype(std::string_view name) {
  static constexpr std::pair<std::string_view, DType> kNames[] = {
      {"float32", DType::F32}, {"float16", DType::F16}, {"bfloat16", DType::BF16},
      {"none", DType::None},   {"int64", DType::I64},   {"bool", DType::Bool},
      {"int32", DType::I32},   {"int16", DType::I16},   {"int8", DType::I8},
      {"uint64", DType::I64},  {"uint32", DType::I32},  {"uint16", DType::I16},
      {"uint8", DType::I8}};
  for (const auto& [known, dtype] : kNames) {
    if (name == known) return dtype;
  }
  return DType::Unsupported;
}

Args parse_args(int count, void** params, int* ranks, int64_t** shapes, const char** dtypes) {
  Args args;
  args.reserve(std::max(count, 0));
  for (int i = 0; i < count; ++i) {
    const Tensor t{{params[i], parse_dtype(dtypes[i])}, ranks[i], shapes[i]};
    require(t.rank >= 0 && std::all_of(t.dims, t.dims + t.rank, [](int64_t d) { return d >= 0; }),
            "an argument", "has a negative size");
    // An empty tensor can name any other sizes, and strides are products of them.
    double extent = 1;
    for (int axis = 0; axis < t.rank; ++axis) extent *= std::max<int64_t>(t.dims[axis], 1);
    require(extent <= 0x1p48, "an argument", "has sizes that no memory could hold");
    require(t.span.data || !t.present() || t.numel() == 0, "an argument", "has no memory");
    args.push_back(t);
  }
  return args;
}

thread_local char last_error[256];

// No exception may cross into the caller.
template <class Launch>
int guarded(const char* kernel, Launch launch) noexcept {
  const auto fail = [&](Status status, const char* cause) {
    std::snprintf(last_error, sizeof last_error, "%s", cause);
    std::fprintf(stderr, "mindspore_fused: %s: %s\n", kernel, cause);
    return status;
  };
  try {
    launch();
    return kOk;
  } catch (const std::invalid_argument& error) {
    return fail(kBadArgument, error.what());
  } catch (const std::bad_alloc&) {
    return fail(kOutOfMemory, "out of memory");
  } catch (const std::exception& error) {
    return fail(kLaunchFailed, error.what());
  }
}

// The input shapes that InferShape gets. MindSpore leaves out numbers and None while it compiles,
// so every op lists the tensors that decide its output shapes first.
struct InputShapes {
  int* ranks;
  int64_t** dims;

  Shape operator[](int64_t i) const { return Shape(dims[i], dims[i] + ranks[i]); }
};

using Shapes = std::vector<Shape>;

// MindSpore does not promise memory for an empty output, so a workspace is never empty.
Shape workspace_shape(int64_t floats) { return {std::max<int64_t>(floats, 1)}; }

Shape column_sums_shape(const Shape& x, int sums) {
  if (!is_known(x)) return {-1};
  return workspace_shape(sums * backend::column_sums_workspace(row_count(x), last_dim(x)));
}

// The shapes of the list that follows a first input of shape (length,).
Shapes first_list(InputShapes in) {
  Shapes list;
  for (int64_t i = 0, length = in[0][0]; i < length; ++i) list.push_back(in[1 + i]);
  return list;
}

Shape norms_shape(const Shapes& list) {
  std::vector<int64_t> numels;
  for (const Shape& shape : list) {
    if (!is_known(shape)) return {-1};
    numels.push_back(product(shape.data(), shape.size()));
  }
  return workspace_shape(backend::norms_workspace(numels));
}

Shapes with_norms_workspace(Shapes list) {
  list.push_back(norms_shape(list));
  return list;
}

Shapes attention_grad_shapes(InputShapes in) {
  const Shape q = in[0];
  const Shape scratch =
      is_known(q) ? workspace_shape(backend::attention_grad_workspace(row_count(q))) : Shape{-1};
  return {q, in[1], in[2], scratch};
}

int64_t last_numel(const Shape& shape) { return product(shape.data(), shape.size()); }
int64_t last_numel(const Shapes& shapes) { return last_numel(shapes.back()); }

}  // namespace

// Defines one op from its problem, an expression of `args`, and its output shapes, one of `in`.
// <Name>Launches counts its runs, which lets a test prove that it did not get the fallback.
// <Name>Workspace is the size of its last output, for callers that cannot take a std::vector.
#define MSF_KERNEL(Name, problem, ...)                                                             \
  static std::atomic<int64_t> launches_##Name{0};                                                  \
  MSF_EXPORT int64_t Name##Launches() { return launches_##Name; }                                  \
  MSF_EXPORT int Name(int count, void** params, int* ranks, int64_t** shapes, const char** dtypes, \
                      void* stream, void*) {                                                       \
    return guarded(#Name, [&] {                                                                    \
      const Args args = parse_args(count, params, ranks, shapes, dtypes);                          \
      backend::run(problem, stream);                                                               \
      ++launches_##Name;                                                                           \
    });                                                                                            \
  }                                                                                                \
  MSF_EXPORT auto Name##InferShape(int* ranks, int64_t** shapes, void*) {                          \
    [[maybe_unused]] const InputShapes in{ranks, shapes};                                          \
    return __VA_ARGS__;                                                                            \
  }                                                                                                \
  MSF_EXPORT int64_t Name##Workspace(int* ranks, int64_t** shapes) {                               \
    return last_numel(Name##InferShape(ranks, shapes, nullptr));                                   \
  }

#define MSF_ATTENTION(L)                                                                    \
  MSF_KERNEL(Attention##L, parse_attention(args, k##L),                                     \
             Shapes{in[0], attention_stats_shape(in[0])})                                   \
  MSF_KERNEL(AttentionGrad##L, parse_attention_grad(args, k##L), attention_grad_shapes(in)) \
  MSF_KERNEL(AttentionBiasGrad##L, parse_attention_bias_grad(args, k##L), in[6])

// The entry points take the names of their problems, hence a namespace of their own.
namespace entry {

MSF_KERNEL(EmaUpdate, msf::EmaUpdate(args), Shape{1})
MSF_KERNEL(LarsUpdate, Lars(args, false), norms_shape(first_list(in)))
MSF_KERNEL(LarsScale, Lars(args, true), with_norms_workspace(first_list(in)))
MSF_KERNEL(ClipByGlobalNorm, msf::ClipByGlobalNorm(args), with_norms_workspace(first_list(in)))

MSF_KERNEL(LayerNorm, msf::LayerNorm(args, false), in[0])
MSF_KERNEL(ResidualLayerNorm, msf::LayerNorm(args, true), Shapes{in[0], in[0]})
MSF_KERNEL(LayerNormGrad, msf::LayerNormGrad(args),
           Shapes{in[0], {last_dim(in[0])}, {last_dim(in[0])}, column_sums_shape(in[0], 2)})

MSF_KERNEL(Gelu, msf::Gelu(args), in[0])
MSF_KERNEL(GeluGrad, msf::GeluGrad(args, false), in[0])
MSF_KERNEL(BiasGeluGrad, msf::GeluGrad(args, true),
           Shapes{in[0], in[2], column_sums_shape(in[0], 1)})

MSF_ATTENTION(BHSD)
MSF_ATTENTION(BSHD)
MSF_ATTENTION(SBHD)

MSF_EXPORT int Interface() { return kInterface; }

// Why this thread's last call failed.
MSF_EXPORT const char* LastError() { return last_error; }

}  // namespace entry
}  // namespace msf
