// What the problems of multi-tensor ops hand to a backend's harness.
#pragma once

#include "core/arguments.h"
#include "core/rule.h"

namespace msf {

// The i-th tensor of each of N lists, in the order of a rule's operands.
template <int N>
struct Entry {
  Span spans[N];
  int64_t numel;
};

template <int N>
using Entries = std::vector<Entry<N>>;

// Of lists whose tensors have equal shapes, and any float dtypes.
template <class... Lists>
Entries<1 + sizeof...(Lists)> float_entries(const List& first, const Lists&... others) {
  Entries<1 + sizeof...(Lists)> entries;
  entries.reserve(first.length);
  for (int64_t i = 0; i < first.length; ++i) {
    entries.push_back(
        {{first[i].floats(), others[i].shaped_like(first[i]).floats()...}, first[i].numel()});
  }
  return entries;
}

inline PerTensor per_tensor(const Tensor& setting, int64_t tensors) {
  const bool is_shared = setting.numel() == 1;
  return {setting.float32s(is_shared ? 1 : tensors), is_shared ? 0 : 1};
}

// The list's length, from the tensor of that size that comes before it.
inline int64_t length_given_by(const Tensor& count) {
  require(count.rank == 1 && count.span.dtype != DType::Unsupported, count.name,
          "must be a vector as long as the list");
  return count.numel();
}

namespace backend {
// The floats that it takes to sum the squares of up to two such lists, and keep a number for each
// tensor and one more.
int64_t norms_workspace(const std::vector<int64_t>& numels);
}  // namespace backend

inline Shape norms_workspace_shape(const Shapes& list) {
  std::vector<int64_t> numels;
  for (const Shape& shape : list) {
    if (!is_known(shape)) return {-1};
    numels.push_back(numel_of(shape));
  }
  return workspace_shape(backend::norms_workspace(numels));
}

// The outputs of an op that returns a tensor for each one of `list`.
inline Shapes with_norms_workspace(Shapes list) {
  list.push_back(norms_workspace_shape(list));
  return list;
}

}  // namespace msf
