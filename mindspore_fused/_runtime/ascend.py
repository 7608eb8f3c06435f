"""The Ascend backend. There `ops.Custom` cannot launch a plain library, so kernels go through the
glue in csrc/ascend/glue: a direct launch in PyNative, and one of its two ops in a graph."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint

from mindspore_fused._runtime import ascend_glue
from mindspore_fused._runtime.ascend_glue import TARGETS
from mindspore_fused._runtime.autograd import is_differentiating
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import PACKAGE, Unavailable
from mindspore_fused._runtime.private_apis import custom_vjp, type_to_type_id
from mindspore_fused._runtime.staging import is_eager, staged


class AscendBackend(Backend):
    is_checked_on_first_use = True

    def __init__(self, name: str, path: Path, glue: Any) -> None:
        super().__init__(name, path)
        glue.so_module.open_library(str(path))
        self._glue = glue

    def _make_op(self, kernel: Kernel) -> Op:
        if kernel.writes:
            return _in_groups(kernel, self._glue)
        launch = _launcher(kernel, self._glue)
        differentiable = custom_vjp(launch)
        differentiable.defbwd(kernel.bprop(self.bind) or _no_gradient)

        def op(*args: Any) -> Any:
            # That is a Cell, which in GRAPH_MODE would compile a call from outside any graph.
            return (
                launch(*args) if is_eager() and not is_differentiating() else differentiable(*args)
            )

        return op


def _no_gradient(*_: Any) -> Any:
    # Without a bprop, MindSpore would silently take the gradient for zero.
    raise RuntimeError('this kernel has no gradient: take it under use_backend("fallback")')


@staged
@lru_cache(maxsize=256, typed=True)
def _on_device(number: float) -> Tensor:
    return Tensor(number, ms.int64 if isinstance(number, int) else ms.float32)


def _launcher(kernel: Kernel, glue: Any) -> Op:
    name, is_multi = kernel.name, kernel.signature.has_several_outputs
    targets = tuple(i for i, is_written in enumerate(kernel.writes) if is_written)
    # A graph's op needs all its targets, so the first stands in for the missing ones.
    leading = targets + targets[:1] * (TARGETS - len(targets))
    module, graph_op = glue.so_module, glue.msf_update if targets else glue.msf_launch

    @staged
    def plan(args: Any) -> tuple[tuple[int, ...], Any]:
        """Which arguments follow the targets, and how the glue finds its way among them."""
        others = tuple(i for i, arg in enumerate(args) if arg is not None and i not in targets)
        passed = (targets if is_eager() else leading) + others
        slot_of = {i: slot for slot, i in reversed(list(enumerate(passed)))}
        slots = [slot_of.get(i, -1) for i in range(len(args))]
        dtypes = kernel.out_dtypes([getattr(arg, "dtype", None) for arg in args])
        if is_eager():
            return others, (slots, dtypes)
        return others, " ".join(
            map(str, [name, len(dtypes), *map(type_to_type_id, dtypes), *slots])
        )

    def launch_now(layout: Any, written: Any, read: Any) -> tuple[Tensor, ...]:
        (slots, dtypes), device = layout, ms.get_current_device().device_target
        tensors = written + [t.contiguous() for t in read]  # A launch takes memory as it lies.
        shapes = module.output_shapes(name, slots, [t.shape for t in tensors], len(dtypes))
        outputs = [
            mint.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)
        ]
        module.launch(name, slots, tensors, len(targets), outputs)
        return tuple(outputs)

    def launch(*args: Any) -> Any:
        others, layout = plan(args)
        tensors = [args[i] if isinstance(args[i], Tensor) else _on_device(args[i]) for i in others]
        if is_eager():
            outputs = launch_now(layout, [args[i] for i in targets], tensors)
        else:
            outputs = graph_op(layout, *[args[i] for i in leading], tuple(tensors))
        return outputs if is_multi else outputs[0]

    return launch


def _in_groups(kernel: Kernel, glue: Any) -> Op:
    """Splits an update, whose tensors are independent, into calls of at most TARGETS targets."""
    slots = kernel.signature.flat_inputs(kernel.length)
    size = TARGETS // sum(argument.is_updated for argument in kernel.signature.inputs.values())
    is_sliced = tuple(argument.dims == "tensors" for _, argument, _ in slots)
    groups = []
    for first in range(0, kernel.length, size):
        members = range(first, min(first + size, kernel.length))
        chosen = tuple(
            i for i, slot in enumerate(slots) if slot.member in members or not slot.argument.is_list
        )
        launch = _launcher(kernel.for_lists_of(len(members)), glue)
        groups.append((launch, chosen, members.start, members.stop))

    def update(*args: Any) -> None:
        for launch, chosen, first, stop in groups:
            own = [_part(args[i], first, stop) if is_sliced[i] else args[i] for i in chosen]
            launch(*own)

    return update


def _part(setting: Any, first: int, stop: int) -> Any:
    """A setting is one value, or one per tensor."""
    return setting[first:stop] if isinstance(setting, Tensor) and setting.size > 1 else setting


def load() -> AscendBackend:
    path = PACKAGE / "libmsf_ascend.so"
    if not path.exists():
        raise Unavailable(
            "the Ascend kernels were not built. Reinstall with MINDSPORE_FUSED_ASCEND=1 and "
            "SOC_VERSION set, after sourcing CANN's set_env.sh"
        )
    if not (importlib.util.find_spec("yaml") and shutil.which("ninja")):
        raise Unavailable("compiling the Ascend glue needs two tools: pip install pyyaml ninja")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = f"{PACKAGE} {path.stat().st_mtime} {ms.__version__} {sys.version}"
    build = cache / "mindspore_fused" / hashlib.sha256(key.encode()).hexdigest()[:16]
    try:
        return AscendBackend("ascend", path, ascend_glue.load(PACKAGE / "csrc", build, "Ascend"))
    except (RuntimeError, ValueError, ImportError, OSError) as error:
        raise Unavailable(f"the Ascend glue could not be built in {build}: {error}") from None
