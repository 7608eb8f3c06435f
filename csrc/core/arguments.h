// A call's inputs and then its outputs, which a problem reads by name and in order.
#pragma once

#include <utility>

#include "core/tensor.h"

namespace msf {

constexpr int64_t kLongestList = 65536;

// One argument for each of a list's tensors.
struct List {
  const Tensor* tensors;
  int64_t length;

  const Tensor& operator[](int64_t i) const { return tensors[i]; }
};

class Arguments {
 public:
  explicit Arguments(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {}

  const Tensor& next(const char* name) { return next_list(name, 1)[0]; }

  List next_list(const char* name, int64_t length) {
    require(length <= kLongestList, name, "must hold at most 65,536 tensors");
    require(length <= unread(), name, "is missing");
    Tensor* first = tensors_.data() + read_;
    for (int64_t i = 0; i < length; ++i) first[i].name = name;
    read_ += length;
    return {first, length};
  }

  // For a call that starts with `lists` equally long lists, and has `others` arguments after them.
  int64_t list_length(int64_t lists, int64_t others) const {
    return std::max<int64_t>(unread() - others, 0) / lists;
  }

  int64_t unread() const { return tensors_.size() - read_; }

 private:
  std::vector<Tensor> tensors_;
  int64_t read_ = 0;
};

}  // namespace msf
