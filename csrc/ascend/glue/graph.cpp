// The ops that compiled code calls. Each takes a Plan, and then its tensors, one by one.
#include <iterator>
#include <sstream>

#include "ascend/glue/call.h"
#include "ops/op_def.h"

#ifndef MSF_FOR_NPU
#include "kernel/cpu/cpu_kernel.h"
#endif

namespace msf::glue {
namespace {

using mindspore::kernel::KernelAttr;
using mindspore::kernel::KernelTensor;
using mindspore::ops::InferInfoPtrList;
using KernelTensors = std::vector<KernelTensor*>;

// As text, because whether a tuple of numbers arrives whole or item by item depends on the device:
// the kernel, the count of its outputs, their types, and then the slots.
struct Plan {
  std::string kernel;
  std::vector<mindspore::TypeId> types;
  Numbers slots;

  explicit Plan(const std::string& text = "") {
    std::istringstream words(text);
    int count = 0;
    words >> kernel >> count;
    for (int id; count-- > 0 && words >> id;) types.push_back(static_cast<mindspore::TypeId>(id));
    slots.assign(std::istream_iterator<int64_t>(words), {});
  }
};

enum Argument { kPlan, kFirstTensor };

class Inference : public mindspore::ops::OpFuncImpl {
 public:
  bool GeneralInferRegistered() const override { return true; }

  ShapeArray InferShape(const mindspore::PrimitivePtr&, const InferInfoPtrList& in) const override {
    std::vector<Operand> tensors;
    for (size_t i = kFirstTensor; i < in.size(); ++i) {
      // The CPU would unfold it, and so hide from the tests what fails on Ascend.
      if (in[i]->IsSequence()) throw std::logic_error("Ascend does not unfold a tuple of tensors");
      tensors.push_back({in[i]->GetShape()});
    }
    const Plan plan(in[kPlan]->GetScalarValueWithCheck<std::string>());
    return Call(plan.kernel, plan.slots, tensors).output_shapes(plan.types.size());
  }

  std::vector<mindspore::TypeId> InferType(const mindspore::PrimitivePtr&,
                                           const InferInfoPtrList& in) const override {
    return Plan(in[kPlan]->GetScalarValueWithCheck<std::string>()).types;
  }
};

std::vector<Operand> operands(const KernelTensors& tensors, size_t first) {
  std::vector<Operand> result;
  for (size_t i = first; i < tensors.size(); ++i) {
    const KernelTensor& t = *tensors[i];
    result.push_back({t.GetShapeVector(), t.dtype_id(), t.device_ptr()});
  }
  return result;
}

template <class Base>
class Launcher : public Base {
 public:
  std::vector<KernelAttr> GetOpSupport() override { return {KernelAttr().AddSkipCheckAttr(true)}; }
  bool Init(const KernelTensors&, const KernelTensors&) override { return true; }
  void set_fullname(const std::string&) override {}  // Ascend calls it, and the base's throws.

  int Resize(const KernelTensors& in, const KernelTensors& out) override {
    const int status = Base::Resize(in, out);
    plan_ = Plan(in[kPlan]->GetValueWithCheck<std::string>());
    const size_t bytes = exchange_size(plan_.kernel);
    this->workspace_size_list_.assign(bytes > 0, bytes);
    return status;
  }

  bool Launch(const KernelTensors& in, const KernelTensors& workspace, const KernelTensors& out,
              void* stream) override {
    Call(plan_.kernel, plan_.slots, operands(in, kFirstTensor))
        .launch(operands(out, 0),
                {stream, workspace.empty() ? nullptr : workspace[0]->device_ptr()});
    return true;
  }

 private:
  Plan plan_;
};

#ifdef MSF_FOR_NPU

void register_kernel(const std::string& op) {
  mindspore::kernel::CustomKernelFactory::Instance().Register(
      op, [] { return std::make_shared<Launcher<mindspore::kernel::KernelMod>>(); });
}

#else  // The same launcher as a CPU kernel, which lets a graph drive the emulator.

using mindspore::kernel::NativeCpuKernelMod;

struct CpuLauncher : Launcher<NativeCpuKernelMod> {
  bool Launch(const KernelTensors& in, const KernelTensors& workspace,
              const KernelTensors& out) override {
    return Launcher::Launch(in, workspace, out, nullptr);
  }
};

void register_kernel(const std::string& op) {
  mindspore::kernel::Factory<NativeCpuKernelMod>::Instance().Register(
      op, [] { return std::make_shared<CpuLauncher>(); });
}

#endif

}  // namespace

// What CustomOpBuilder generates from YAML, which would have to list each count beforehand.
std::string define_op(int targets, int sources) {
  using namespace mindspore;
  static Inference inference;
  // MindSpore sends an op to the kernels of extensions by this prefix.
  const std::string name = "Custom_msf_" + std::to_string(targets) + "_" + std::to_string(sources);
  auto* op = new ops::OpDef{name, {}, {{"outputs", ops::DT_TUPLE_TENSOR, -1}}, {}, {}, inference};
  for (int i = 0; i < kFirstTensor + targets + sources; ++i) {
    const std::string argument = "x" + std::to_string(i);
    op->args_.push_back({argument, i == kPlan ? ops::DT_STR : ops::DT_TENSOR});
    op->indexes_[argument] = i;
    if (targets == 0) continue;
    const bool is_written = i >= kFirstTensor && i < kFirstTensor + targets;
    op->signatures_.emplace_back(
        argument, is_written ? SignatureEnumRW::kRWWrite : SignatureEnumRW::kRWDefault,
        SignatureEnumKind::kKindPositionalKeyword);
  }
  ops::AddOpDef(name, op);  // Which keeps the pointer.
  register_kernel(name);
  return name;
}

}  // namespace msf::glue
