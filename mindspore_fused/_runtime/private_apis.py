"""Every import from MindSpore's private modules, and why. cells.py knows the inside of a Cell."""

from __future__ import annotations

import pkgutil
from typing import Any

import mindspore as ms


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"mindspore.{path}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"mindspore_fused needs mindspore.{path.replace(':', '.')}, which MindSpore "
            f"{ms.__version__} lacks. Install a version from 2.7 to 2.10"
        ) from error


# Says whether autograd is recording, suspends amp for an eager call, and waits for any device.
pynative_executor = _find("nn.cell:_pynative_executor")
NO_MIXED_PRECISION = _find("_c_expression:MixedPrecisionType.NOTSET")

# Whether a view has gaps or an offset. `is_contiguous` misses the offset.
is_strided_or_offset = _find("common.tensor:Tensor._need_contiguous")

# A Tensor's members without their wrappers, which are most of their cost on a list of thousands.
address_of = _find("common.tensor:TensorPy_._data_ptr")
shape_of = _find("common.tensor:Tensor._shape").__get__
dtype_of = _find("common.tensor:Tensor._dtype").__get__
is_contiguous = _find("common.tensor:TensorPy_.is_contiguous")

# Says whether a trace is recording, which would run an update twice.
jit_context = _find("ops.primitive:jit_context")

# The public `constexpr` sees None for a dynamic shape, and would pass a mismatch.
primexpr = _find("ops.primitive:_primexpr")

# How the compiler describes a tensor, a Parameter and a number to staged code.
TensorType = _find("common.dtype:TensorType")
RefType = _find("common.dtype:RefType")
NumberType = _find("common.dtype:typing.Number")

# Declare the inputs that an op writes. Without them it writes to a cast copy under `to_float`.
make_signature = _find("ops.signature:make_sig")
SignatureAccess = _find("ops.signature:sig_rw")

# What amp O1 does not rewrite. It has no public way to exempt code.
cells_not_rewritten = _find("rewrite.common.namespace:_subtree_black_list")
functions_not_rewritten = _find(
    "rewrite.parsers.assign_parser:AssignParser._function_parse_black_list"
)

# Such as "ascend910b". The public query is deprecated.
ascend_chip = _find("_c_expression:MSContext").get_instance().get_ascend_soc_version

# Gives a bprop to a direct call. A Cell with a `bprop` would record the whole call once more.
AutogradFunction = _find("common._grad_function:_Function")

# Gives a bprop to an op of the Ascend glue.
custom_vjp = _find("ops.function.grad.grad_func:custom_vjp")

# The Ascend glue takes dtypes by MindSpore's numbers.
type_to_type_id = _find("_c_expression.typing:type_to_type_id")

# A recomputed Cell holds its old `construct`, so `fuse` must wrap the new one.
recompute_generator = _find("common.recompute:recompute_generator")

# For the benchmark. `ms.vjp` would run the forward pass twice, and GradOperation would let a graph
# drop it.
Grad = _find("ops.composite.base:_Grad")

# Nothing public says that a graph is for an export, or keeps the next export from reusing it.
compile_cell = _find("nn.cell:_cell_graph_executor.compile")
graph_names_by_cell = _find("nn.cell:cells_compile_cache")

# For `fuse`. The public `export` would write every weight to a file.
graph_as_bytes = _find("nn.cell:_cell_graph_executor._get_func_graph_proto")
ModelProto = _find("train.mind_ir_pb2:ModelProto")

# For `profile`. The public profiler logs, parses in other processes, and keeps its settings.
DeviceProfiler = _find("_c_expression:Profiler")
ProfilerInterface = _find("profiler.profiler_interface:ProfilerInterface")
