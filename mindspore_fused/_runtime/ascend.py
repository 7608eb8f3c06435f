"""The Ascend backend. There `ops.Custom` cannot launch a plain library, so kernels go through the
glue in csrc/ascend/glue: a direct launch in PyNative, and one of its ops in a graph."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint

from mindspore_fused._catalog._signature import Signature
from mindspore_fused._runtime import ascend_glue
from mindspore_fused._runtime.autograd import is_differentiating
from mindspore_fused._runtime.backend import Backend
from mindspore_fused._runtime.kernel import Kernel, Op
from mindspore_fused._runtime.libraries import PACKAGE, Unavailable, warn_of_fallback
from mindspore_fused._runtime.private_apis import custom_vjp, type_to_type_id
from mindspore_fused._runtime.scalars import scalar_tensor
from mindspore_fused._runtime.staging import is_eager, staged, symbol_for, symbols

# No check can run by itself here: a graph cannot be compiled while another one is.
_UNTRIED = "compiled code has not passed a check on this NPU. Run `mindspore-fused check` once"
_UNDER_GE = 'jit_level="O2" compiles for GE, which cannot launch the kernels. Use O0 or O1'


def is_compiling_for_ge() -> bool:
    return not is_eager() and ms.context.get_jit_config().get("jit_level") == "O2"


class AscendBackend(Backend):
    is_checked_on_first_use = True

    def __init__(self, name: str, path: Path, glue: Any, graph_stamp: Path) -> None:
        """`graph_stamp` is a file that exists once compiled calls have passed on the device."""
        # CANN registers the kernels as their library is opened, so the device must be up by then.
        mint.empty(1, device=ms.get_current_device().device_target).data_ptr()
        super().__init__(name, path)
        glue.open_library(str(path))
        self._glue, self._graph_stamp, self._is_trying_graphs = glue, graph_stamp, False

    def refusal(self, kernel: Signature, tensors: Sequence[Any]) -> str | None:
        if (reason := super().refusal(kernel, tensors)) or is_eager():
            return reason
        if reason := _UNDER_GE if is_compiling_for_ge() else self.why_no_graphs():
            warn_of_fallback(reason)
        return reason

    def why_no_graphs(self) -> str | None:
        return None if self._is_trying_graphs or self._graph_stamp.exists() else _UNTRIED

    @contextmanager
    def trying_graphs(self) -> Iterator[None]:
        self._is_trying_graphs = True
        try:
            yield
        finally:
            self._is_trying_graphs = False

    def record_graphs(self, have_passed: bool) -> None:
        if have_passed:
            self._graph_stamp.touch()
        else:
            self._graph_stamp.unlink(missing_ok=True)

    def _make_op(self, kernel: Kernel) -> Op:
        launch = _launcher(kernel, self._glue)
        if kernel.writes:
            return launch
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


_on_device = staged(scalar_tensor)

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
    target_runs, is_target = _runs(targets), frozenset(targets).__contains__

    @staged
    def plan(args: Any) -> tuple[Runs, Any, str]:
        """Which arguments follow the targets, how the glue finds each, and a graph's op for it."""
        others = tuple(i for i, arg in enumerate(args) if arg is not None and not is_target(i))
        slot_of = {i: slot for slot, i in enumerate(targets + others)}
        slots = [slot_of.get(i, -1) for i in range(len(args))]
        dtypes = kernel.out_dtypes([getattr(arg, "dtype", None) for arg in args])
        runs = _runs(others, {i for i in others if isinstance(args[i], (int, float))})
        if is_eager():
            return runs, (slots, dtypes), ""
        text = " ".join(map(str, [name, len(dtypes), *map(type_to_type_id, dtypes), *slots]))
        return runs, text, symbol_for(ascend_glue.graph_op(glue, len(targets), len(others)))

    def launch_now(layout: Any, written: Any, read: Any) -> tuple[Tensor, ...]:
        (slots, dtypes), device = layout, ms.get_current_device().device_target
        tensors = [*written, *[t.contiguous() for t in read]]  # A launch takes memory as it lies.
        shapes = glue.output_shapes(name, slots, [t.shape for t in tensors], len(dtypes))
        outputs = [
            mint.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)
        ]
        glue.launch(name, slots, tensors, len(targets), outputs)
        return tuple(outputs)

    def launch(*args: Any) -> Any:
        others, layout, graph_op = plan(args)
        written, read = _tensors_in(args, target_runs), _tensors_in(args, others)
        if is_eager():
            outputs = launch_now(layout, written, read)
        else:
            outputs = getattr(symbols, graph_op)(layout, *written, *read)
        return outputs if is_multi else outputs[0]

    return launch


def load() -> AscendBackend:
    path = PACKAGE / "libmsf_ascend.so"
    if not path.exists():
        raise Unavailable(
            "the Ascend kernels were not built. Reinstall with MINDSPORE_FUSED_ASCEND=1 and "
            "SOC_VERSION set, after sourcing CANN's set_env.sh"
        )
    if not shutil.which("ninja"):
        raise Unavailable("compiling the Ascend glue needs Ninja: pip install ninja")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cann = os.path.realpath(os.environ.get("ASCEND_OPP_PATH", "/"))  # It leads to one version.
    key = f"{PACKAGE} {path.stat().st_mtime} {ms.__version__} {sys.version} {cann}"
    build = cache / "mindspore_fused" / hashlib.sha256(key.encode()).hexdigest()[:16]
    if not any(build.glob("*.so")):
        print("mindspore_fused compiles its Ascend glue once: a minute or two", file=sys.stderr)
    try:
        glue = ascend_glue.load(PACKAGE / "csrc", build, "Ascend")
        return AscendBackend("ascend", path, glue, build / "graphs_passed")
    except (RuntimeError, ValueError, ImportError, OSError) as error:
        raise Unavailable(f"the Ascend glue could not be built in {build}: {error}") from None
