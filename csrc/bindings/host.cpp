// The Python module mindspore_fused._host: asks the CPU what it can run, and calls an aot entry
// point directly, so that an eager op need not go through MindSpore's queue.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bindings/blocks.h"
#include "core/aot.h"
#include "core/shape.h"

namespace py = pybind11;

namespace msf {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> best_first;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA also has F16C, which Clang cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      best_first.push_back("avx512");
    }
    best_first.push_back("avx2");
  }
#endif
  best_first.push_back("baseline");
  return best_first;
}

// Lays out Python arguments as MindSpore would for an aot op.
class Call {
 public:
  Call(size_t count, py::dict dtype_names, const py::tuple& readers)
      : shape_of_(readers[0]),
        dtype_of_(readers[1]),
        address_of_(readers[2]),
        is_contiguous_(readers[3]),
        dtype_names_(std::move(dtype_names)) {
    numbers_.reserve(count);  // params_ points into it.
  }

  // False for a tensor whose memory cannot be used as it is.
  bool add(py::handle arg) {
    if (arg.is_none()) {
      add(nullptr, "none", 0);
    } else if (PyFloat_Check(arg.ptr())) {
      numbers_.emplace_back().real = arg.cast<float>();
      add(&numbers_.back(), "float32", 0);
    } else if (PyLong_Check(arg.ptr())) {
      numbers_.emplace_back().integer = arg.cast<int64_t>();
      add(&numbers_.back(), "int64", 0);
    } else {
      return add_tensor(arg);
    }
    return true;
  }

  int run(AotEntry* entry) {
    std::vector<int64_t*> shapes;
    int64_t* next = dims_.data();
    for (int rank : ranks_) shapes.push_back(std::exchange(next, next + rank));
    py::gil_scoped_release release;
    return entry(static_cast<int>(params_.size()), params_.data(), ranks_.data(), shapes.data(),
                 dtypes_.data(), nullptr, nullptr);
  }

 private:
  union Number {
    float real;
    int64_t integer;
  };

  void add(void* data, const char* dtype, size_t rank) {
    params_.push_back(data);
    dtypes_.push_back(dtype);
    ranks_.push_back(static_cast<int>(rank));
  }

  // Unlike reader(tensor), it builds no tuple of arguments.
  static py::object read(const py::object& reader, py::handle tensor) {
    PyObject* result = PyObject_CallOneArg(reader.ptr(), tensor.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  // The address is read anew at every call: set_data() and checkpoint loading move a Parameter.
  // data_ptr() also waits for the ops that MindSpore still has queued.
  bool add_tensor(py::handle tensor) {
    const py::tuple shape = read(shape_of_, tensor);
    bool empty = false;
    for (py::handle dim : shape) empty |= dims_.emplace_back(dim.cast<int64_t>()) == 0;
    void* data = empty ? nullptr : PyLong_AsVoidPtr(read(address_of_, tensor).ptr());
    add(data, dtype_name(read(dtype_of_, tensor)), shape.size());
    return empty || (data && read(is_contiguous_, tensor).cast<bool>());
  }

  // Hashing a MindSpore dtype is slow, and a list holds few distinct ones.
  const char* dtype_name(const py::object& dtype) {
    auto [entry, is_new] = seen_dtypes_.try_emplace(dtype.ptr());
    if (is_new) entry->second = {dtype, dtype_names_[dtype].cast<std::string>()};
    return entry->second.second.c_str();
  }

  const py::object shape_of_, dtype_of_, address_of_, is_contiguous_;
  py::dict dtype_names_;
  std::unordered_map<PyObject*, std::pair<py::object, std::string>> seen_dtypes_;
  std::vector<Number> numbers_;
  std::vector<void*> params_;
  std::vector<const char*> dtypes_;
  std::vector<int> ranks_;
  std::vector<int64_t> dims_;
};

std::optional<int> launch(uintptr_t entry, const py::tuple& args, py::dict dtype_names,
                          const py::tuple& readers) {
  Call call(args.size(), std::move(dtype_names), readers);
  for (py::handle arg : args) {
    if (!call.add(arg)) return std::nullopt;
  }
  return call.run(reinterpret_cast<AotEntry*>(entry));
}

Shapes output_shapes(uintptr_t infer, bool several, Shapes inputs) {
  std::vector<int> ranks;
  std::vector<int64_t*> dims;
  for (Shape& shape : inputs) {
    ranks.push_back(static_cast<int>(shape.size()));
    dims.push_back(shape.data());
  }
  const auto call = [&](auto result) {
    using Infer = decltype(result)(int*, int64_t**, void*);
    return reinterpret_cast<Infer*>(infer)(ranks.data(), dims.data(), nullptr);
  };
  return several ? call(Shapes()) : Shapes{call(Shape())};
}

}  // namespace
}  // namespace msf

PYBIND11_MODULE(_host, m) {
  m.def("instruction_sets", &msf::instruction_sets, "What this CPU can run, best first.");
  m.def("launch", &msf::launch,
        "Run the aot entry point at an address and return its status, or None, with nothing run, "
        "if a tensor is strided or has no memory yet. The readers give a tensor's shape, dtype and "
        "address, and whether it is contiguous.");
  m.def("output_shapes", &msf::output_shapes,
        "Call the InferShape at an address, on the shapes of a call's tensors.");
  py::class_<msf::Block>(m, "Block", py::buffer_protocol(), "At least so many uninitialised bytes.")
      .def(py::init<size_t>())
      .def_buffer([](msf::Block& block) {
        return py::buffer_info(static_cast<uint8_t*>(block.data()), block.size());
      });
}
