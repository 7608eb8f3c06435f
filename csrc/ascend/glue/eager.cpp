// The Python module, and direct launches in PyNative. Python allocates the outputs.
#include <pybind11/stl.h>

#include "ascend/glue/call.h"

namespace msf::glue {
namespace {

using Tensors = std::vector<ms::Tensor>;

std::vector<Operand> operands(Tensors::const_iterator first, size_t count) {
  std::vector<Operand> result;
  for (auto t = first; t != first + count; ++t) {
    result.push_back({t->shape(), t->data_type(), t->numel() ? t->GetDataPtr() : nullptr});
  }
  return result;
}

class Runner : public ms::pynative::PyboostRunner {
 public:
  Runner(const std::string& kernel, const Numbers& slots, size_t results)
      : PyboostRunner(kernel), slots_(slots), results_(results) {}

  size_t CalcWorkspace() override { return exchange_size(op_name()); }

  void LaunchKernel() override {
    glue::Call(op_name(), slots_, operands(inputs().begin(), inputs().size()))
        .launch(operands(outputs().begin(), results_), {stream(), workspace_ptr()});
  }

 private:
  Numbers slots_;
  size_t results_;
};

// The first `targets` inputs are updated in place, and so count as outputs too.
void launch(const std::string& kernel, const Numbers& slots, const Tensors& inputs, int64_t targets,
            const Tensors& results) {
  Tensors outputs = results;
  outputs.insert(outputs.end(), inputs.begin(), inputs.begin() + targets);
  std::make_shared<Runner>(kernel, slots, results.size())->Run(inputs, outputs);
}

std::vector<Numbers> output_shapes(const std::string& kernel, const Numbers& slots,
                                   const std::vector<Numbers>& shapes, size_t count) {
  std::vector<Operand> tensors;
  for (const Numbers& shape : shapes) tensors.push_back({shape});
  return Call(kernel, slots, tensors).output_shapes(count);
}

void open_library(const std::string& path) {
  library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
}

}  // namespace
}  // namespace msf::glue

PYBIND11_MODULE(MS_EXTENSION_NAME, m) {
  m.def("open_library", &msf::glue::open_library);
  m.def("output_shapes", &msf::glue::output_shapes);
  m.def("launch", PYBOOST_CALLER(0, msf::glue::launch));
  m.def("define_op", &msf::glue::define_op);
}
