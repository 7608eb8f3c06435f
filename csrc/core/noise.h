// sum = (sum + deviation * z) * scale, for standard normal z.
//
// Each four neighbours of a tensor, a quad, share a counter of normal.h. Its words are:
//
//   the low 32 bits of the quad's number | its high 16, and the tensor's 16 | step | stream
//
// So z does not depend on how the work is cut, and no two elements, steps or streams share it.
#pragma once

#include "core/aliasing.h"
#include "core/multi_tensor.h"
#include "core/normal.h"

namespace msf {

struct NoiseSettings {
  const uint32_t *key, *counter;
  const float *deviation, *scale;
};

// The harnesses do not tell a rule where it is, so each backend has its own loop for this one.
struct NoiseRule : Operands<kUpdated> {
  static_assert(kLongestList <= 1 << 16);

  PhiloxKey key;
  uint32_t tensor, step, stream;
  float deviation, scale;

  MSF_INLINE NoiseRule(int64_t tensor, const NoiseSettings& given)
      : key{given.key[0], given.key[1]},
        tensor(static_cast<uint32_t>(tensor)),
        step(given.counter[0]),
        stream(given.counter[1]),
        deviation(is_amount(*given.deviation) ? *given.deviation : kNaN),
        scale(is_amount(*given.scale) ? *given.scale : kNaN) {}

  // z for the quads `first + offsets`, a sum that must not carry out of the low word.
  template <class Lanes>
  MSF_INLINE auto draw(int64_t first, typename Lanes::Words offsets = {}) const {
    const typename Lanes::Words all{};
    const uint32_t low = static_cast<uint32_t>(first), high = static_cast<uint32_t>(first >> 32);
    return normals<Lanes>({offsets + low, all + (high << 16 | tensor), all + step, all + stream},
                          key);
  }

  template <class V>
  MSF_INLINE V operator()(V sum, V z) const {
    return (sum + z * deviation) * scale;
  }
};

struct AddNoise {
  Entries<1> sums;
  NoiseSettings settings;

  explicit AddNoise(Arguments& args) {
    const List list = args.next_list("sums", args.list_length(/*lists=*/1, /*others=*/5));
    for (int64_t i = 0; i < list.length; ++i) list[i].float32s(list[i].numel());
    sums = float_entries(list);
    require_no_aliasing({list}, {});
    settings.key = two_words(args.next("key"));
    settings.counter = two_words(args.next("counter"));
    settings.deviation = args.next("deviation").number();
    settings.scale = args.next("scale").number();
    args.next("workspace");  // An op must have an output.
  }

  static Shape output_shapes(InputShapes) { return workspace_shape(0); }

 private:
  static const uint32_t* two_words(const Tensor& given) {
    require(given.span.dtype == DType::I32 && given.numel() == 2, given.name, "must be two int32s");
    return given.span.as<uint32_t>();
  }
};

namespace backend {
void run(const AddNoise& problem, void* stream);
}

}  // namespace msf
