"""The Ascend backend. There `ops.Custom` cannot launch a plain library, so kernels go through the
glue in csrc/ascend/glue: a direct launch in PyNative, and one of its two ops in a graph."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Container, Sequence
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


Runs = tuple[tuple[int, int], ...]


def _runs(places: Sequence[int], alone: Container[int] = ()) -> Runs:
    """Joins neighbours into slices: a graph recurses once for each turn of a loop."""
    runs: list[tuple[int, int]] = []
    for i in places:
        if runs and runs[-1][1] == i and i not in alone and i - 1 not in alone:
            runs[-1] = (runs[-1][0], i + 1)
        else:
            runs.append((i, i + 1))
    return tuple(runs)


def _tensors_in(args: tuple[Any, ...], runs: Runs) -> tuple[Tensor, ...]:
    """A number is a run by itself."""
    tensors: tuple[Tensor, ...] = ()
    for first, stop in runs:
        is_number = not isinstance(args[first], Tensor)
        tensors += (_on_device(args[first]),) if is_number else args[first:stop]
    return tensors


def _launcher(kernel: Kernel, glue: Any) -> Op:
    name, is_multi = kernel.name, kernel.signature.has_several_outputs
    targets = tuple(i for i, is_written in enumerate(kernel.writes) if is_written)
    # A graph's op needs all its targets, so the first stands in for the missing ones.
    leading = targets + targets[:1] * (TARGETS - len(targets))
    target_runs, leading_runs = _runs(targets), _runs(leading)
    module, graph_op = glue.so_module, glue.msf_update if targets else glue.msf_launch

    @staged
    def plan(args: Any) -> tuple[Runs, Any]:
        """Which arguments follow the targets, and how the glue finds its way among them."""
        others = tuple(i for i, arg in enumerate(args) if arg is not None and i not in targets)
        passed = (targets if is_eager() else leading) + others
        slot_of = {i: slot for slot, i in reversed(list(enumerate(passed)))}
        slots = [slot_of.get(i, -1) for i in range(len(args))]
        dtypes = kernel.out_dtypes([getattr(arg, "dtype", None) for arg in args])
        runs = _runs(others, {i for i in others if isinstance(args[i], (int, float))})
        if is_eager():
            return runs, (slots, dtypes)
        return runs, " ".join(map(str, [name, len(dtypes), *map(type_to_type_id, dtypes), *slots]))

    def launch_now(layout: Any, written: Any, read: Any) -> tuple[Tensor, ...]:
        (slots, dtypes), device = layout, ms.get_current_device().device_target
        tensors = [*written, *[t.contiguous() for t in read]]  # A launch takes memory as it lies.
        shapes = module.output_shapes(name, slots, [t.shape for t in tensors], len(dtypes))
        outputs = [
            mint.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)
        ]
        module.launch(name, slots, tensors, len(targets), outputs)
        return tuple(outputs)

    def launch(*args: Any) -> Any:
        others, layout = plan(args)
        tensors = _tensors_in(args, others)
        if is_eager():
            outputs = launch_now(layout, _tensors_in(args, target_runs), tensors)
        else:
            outputs = graph_op(layout, *_tensors_in(args, leading_runs), tensors)
        return outputs if is_multi else outputs[0]

    return launch


def _in_groups(kernel: Kernel, glue: Any) -> Op:
    """Splits an update, whose tensors are independent, into calls of at most TARGETS targets."""
    slots = kernel.signature.flat_inputs(kernel.length)
    size = TARGETS // sum(argument.is_updated for argument in kernel.signature.inputs.values())
    sliced = {i for i, slot in enumerate(slots) if slot.argument.dims == "tensors"}
    groups = []
    for first in range(0, kernel.length, size):
        members = range(first, min(first + size, kernel.length))
        chosen = tuple(
            i for i, slot in enumerate(slots) if slot.member in members or not slot.argument.is_list
        )
        launch = _launcher(kernel.for_lists_of(len(members)), glue)
        runs = tuple((begin, end, begin in sliced) for begin, end in _runs(chosen, sliced))
        groups.append((launch, runs, members.start, members.stop))

    def update(*args: Any) -> None:
        for launch, runs, first, stop in groups:
            own: tuple[Any, ...] = ()
            for begin, end, is_sliced in runs:
                own += (_part(args[begin], first, stop),) if is_sliced else args[begin:end]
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
