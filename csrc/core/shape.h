// Shapes, as a problem's output_shapes() gets and returns them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace msf {

// While a graph is compiled, a dimension may be -1 (unknown), and the shape {-2} (unknown rank).
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;

inline bool is_known(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(), [](int64_t dim) { return dim >= 0; });
}

inline int64_t last_dim(const Shape& shape) {
  return shape.empty() ? 1 : std::max<int64_t>(shape.back(), -1);
}

inline int64_t product(const int64_t* dims, size_t count) {
  int64_t result = 1;
  for (size_t i = 0; i < count; ++i) result *= dims[i];
  return result;
}

inline int64_t numel_of(const Shape& shape) { return product(shape.data(), shape.size()); }

// The product of all dimensions but the last.
inline int64_t row_count(const Shape& shape) {
  return shape.empty() ? 1 : product(shape.data(), shape.size() - 1);
}

// MindSpore does not promise memory for an empty output, so a workspace is never empty.
inline Shape workspace_shape(int64_t floats) { return {std::max<int64_t>(floats, 1)}; }

// Hands out the shapes of a call's inputs in order. MindSpore leaves out numbers and None while it
// compiles, so the tensors that decide the output shapes must come before any of those.
class InputShapes {
 public:
  InputShapes(int* ranks, int64_t** dims) : ranks_(ranks), dims_(dims) {}

  Shape next() {
    const int64_t* dims = *dims_++;
    return Shape(dims, dims + *ranks_++);
  }

  void skip(std::initializer_list<const char*> names) {
    ranks_ += names.size();
    dims_ += names.size();
  }

  // A tensor of shape (length,), and then the list. MindSpore gives no count of the inputs.
  Shapes next_counted_list() {
    Shapes list(next().front());
    for (Shape& shape : list) shape = next();
    return list;
  }

 private:
  int* ranks_;
  int64_t** dims_;
};

}  // namespace msf
