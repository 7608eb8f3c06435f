"""Chooses among our kernel, a vendor's op and the fallback, before anything is launched."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, NoReturn, Union

from mindspore_fused._runtime import devices, settings
from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.autograd import is_tracing
from mindspore_fused._runtime.backend import ROUNDING_ALONE, Backend
from mindspore_fused._runtime.cpu import CpuBackend
from mindspore_fused._runtime.exports import is_for_onnx, never_reuse_export
from mindspore_fused._runtime.interrupts import uninterrupted
from mindspore_fused._runtime.kernel import Kernel, Op, Vendor
from mindspore_fused._runtime.libraries import Unavailable, warn_of_fallback
from mindspore_fused._runtime.staging import is_eager, symbol_for, symbols
from mindspore_fused._runtime.targets import require_writable

POLICIES = ("auto", "native", "fallback")

Choice = Union[Op, str, None]  # An op, its symbol in a graph, or None for the fallback.

_policies: dict[object, str] = {}  # One for each open block. The latest holds.


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses how ops run inside a `with` block, in every thread of the process.

    "auto" takes a vendor's op or our kernel where there is one, "native" our kernel or raises, and
    "fallback" uses MindSpore's own ops. Compiled code keeps the choice it was compiled under.
    """
    if name not in POLICIES:
        raise ValueError(f"name must be one of {', '.join(POLICIES)}, not {name!r}")
    block = object()
    _policies[block] = name
    try:
        yield
    finally:
        del _policies[block]


def policy() -> str:
    chosen = list(_policies.values())
    return chosen[-1] if chosen else settings.one_of("MINDSPORE_FUSED_BACKEND", POLICIES)


@dataclass(frozen=True)
class Explanation:
    backend: str  # "fallback", "vendor", or a name such as "cpu-avx512".
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


class _Explained(Exception):
    """Ends a dry run at the point where its op would launch."""


class _DryRun(threading.local):
    is_active = False


_dry_run = _DryRun()


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which implementation `op(*args, **kwargs)` would get, and why, without running it."""
    if not getattr(op, "__module__", "").startswith("mindspore_fused.ops"):
        raise TypeError(f"op must be a function of mindspore_fused.ops, not {op!r}")
    _dry_run.is_active = True
    try:
        op(*args, **kwargs)
    except _Explained as stop:
        explanation: Explanation = stop.args[0]
        return explanation
    finally:
        _dry_run.is_active = False
    raise AssertionError(f"{op.__name__} returned without a dispatch")


def _stop(explanation: Explanation, *_: Any) -> NoReturn:
    raise _Explained(explanation)


def _current_backend(device: str | None = None) -> Backend | str:
    """Or why every op takes its fallback now."""
    if policy() == "fallback":
        return 'the backend is set to "fallback"'
    backend = devices.backend_for(device or devices.current_device())
    return str(backend) if isinstance(backend, Unavailable) else backend


def why_no_kernels() -> str | None:
    backend = _current_backend()
    return backend if isinstance(backend, str) else None


def has_cpu_kernels() -> bool:
    return isinstance(_current_backend(), CpuBackend)


def accelerator_has(kernel_name: str) -> bool:
    backend = _current_backend()
    return not isinstance(backend, (str, CpuBackend)) and backend.has(kernel_name)


def narrow_products() -> str:
    """What `compute_dtype=bfloat16` does now."""
    backend = _current_backend()
    return ROUNDING_ALONE if isinstance(backend, str) else backend.narrow_products()


def takes_vendors() -> bool:
    return policy() == "auto" and devices.runs_vendor_ops()


def _decide(kernel: Kernel, tensors: Sequence[Any]) -> Backend | Vendor | str:
    """What runs the call, or the reason to fall back."""
    if not is_eager():
        never_reuse_export()
        if is_for_onnx():
            return 'an ONNX file cannot hold a kernel. Export under use_backend("auto")'
    device = devices.current_device()
    for vendor in kernel.vendors.get(device, ()):
        if takes_vendors() and vendor.fits(*tensors):
            return vendor
    if kernel.stand_in and not devices.is_on_cpu() and policy() != "fallback":
        return kernel.stand_in
    backend = _current_backend(device)
    if isinstance(backend, str):
        if policy() == "auto":
            warn_of_fallback(backend)
        return backend
    if kernel.stand_in and not backend.has(kernel.name):
        return kernel.stand_in
    return backend.refusal(kernel.signature, tensors) or backend


def _explanation(kernel: Kernel, decision: Backend | Vendor | str, is_narrow: bool) -> Explanation:
    rounding = ROUNDING_ALONE
    if isinstance(decision, Backend):
        name, reason = decision.name, f"its {kernel.name} kernel fits the call"
        rounding = decision.narrow_products()
    elif isinstance(decision, Vendor):
        taken = decision.name if decision is kernel.stand_in else f'"auto" takes {decision.name}'
        name, reason = "vendor", f"{taken} on this device: no kernel of ours is known to be faster"
    else:
        name, reason = "fallback", decision
    return Explanation(name, f"{reason}; {rounding}" if is_narrow else reason)


def choose(
    kernel: Kernel,
    tensors: Sequence[Any],
    is_narrow: bool = False,
    deciding: Sequence[Any] | None = None,
) -> Choice:
    """What runs `kernel` on these tensors, which are in its order. For staged code.

    A caller that knows the others to be initialised and like these may name the `deciding` ones.
    Each look at thousands of tensors costs milliseconds.
    """
    deciding = tensors if deciding is None else deciding
    if kernel.writes and is_tracing():
        raise RuntimeError(
            'a trace would run this update twice: use capture_mode="ast", the default'
        )
    decision = _decide(kernel, deciding)
    if _dry_run.is_active:
        return partial(_stop, _explanation(kernel, decision, is_narrow))
    if isinstance(decision, Backend):
        if not is_eager():
            return symbol_for(decision.bind_compiled(kernel, tensors))
        _run_initializers(deciding)
        return decision.bind_eager(kernel)
    if isinstance(decision, Vendor):
        return partial(without_amp, decision.run) if is_eager() else symbol_for(decision.run)
    if policy() == "native":
        raise RuntimeError(f'the backend is "native", but {kernel.name} cannot run: {decision}')
    if kernel.writes and is_eager():
        require_writable(kernel, tensors)
    return None


def _run_initializers(tensors: Sequence[Any]) -> None:
    """As a compiled call does. An eager kernel would read zeros."""
    for tensor in tensors:
        if getattr(tensor, "init", None) is not None:
            tensor.init_data()


def _fall_back_eagerly(fallback: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    # Ctrl-C among MindSpore's eager ops can crash it, or leave a later op waiting for ever.
    with uninterrupted():
        return without_amp(fallback, *args)


def dispatch(op: Choice, fallback: Callable[..., Any], *args: Any) -> Any:
    """Calls what `choose` chose. A fallback takes the arguments of its kernel."""
    if op is None:
        return _fall_back_eagerly(fallback, args) if is_eager() else fallback(*args)
    return (getattr(symbols, op) if isinstance(op, str) else op)(*args)


def dispatch_lists(
    op: Choice,
    fallback: Callable[..., Any],
    before: tuple[Any, ...],
    lists: tuple[Sequence[Any], ...],
    after: tuple[Any, ...],
) -> Any:
    """The same for up to five lists between other inputs. The fallback gets each as one argument.

    They are unpacked only here, because a graph's time and memory for that grow with the square
    of the arguments that one function hands on to another.
    """
    if op is None:
        args = (*before, *lists, *after)
        return _fall_back_eagerly(fallback, args) if is_eager() else fallback(*args)
    a, b, c, d, e = (*lists, (), (), (), ())[:5]
    if isinstance(op, str):
        return getattr(symbols, op)(*before, *a, *b, *c, *d, *e, *after)
    return op(*before, *a, *b, *c, *d, *e, *after)
