// The two ops that compiled code calls, msf_launch and msf_update. Their definitions are in
// _runtime/ascend_glue.py. Both take a Plan, and then tensors.
#include <iterator>
#include <sstream>

#include "ascend/glue/call.h"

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
      if (!in[i]->IsSequence()) {
        tensors.push_back({in[i]->GetShape()});
        continue;
      }
      for (const auto& item : in[i]->GetSequenceElements()) tensors.push_back({item->GetShape()});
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

bool register_kernel(const std::string& op) {
  return mindspore::kernel::CustomKernelFactory::Instance().Register(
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

bool register_kernel(const std::string& op) {
  mindspore::kernel::Factory<NativeCpuKernelMod>::Instance().Register(
      op, [] { return std::make_shared<CpuLauncher>(); });
  return true;
}

#endif

// Not MS_CUSTOM_OPS_REGISTER, which can appear only once in a file.
const bool are_registered =
    register_kernel("Custom_msf_launch") && register_kernel("Custom_msf_update");

}  // namespace
}  // namespace msf::glue

namespace mindspore::ops {
DECLARE_CUSTOM_OP_IMPL(msf_launch, msf::glue::Inference);
DECLARE_CUSTOM_OP_IMPL(msf_update, msf::glue::Inference);
}  // namespace mindspore::ops
