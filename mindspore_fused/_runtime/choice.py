"""Chooses between a kernel and the fallback, before anything is launched."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Callable, NoReturn, Union

import mindspore as ms

from mindspore_fused._runtime import devices, settings
from mindspore_fused._runtime.kernel import Backend, Kernel, Op, Unavailable
from mindspore_fused._runtime.staging import is_eager, is_tracing, symbol_for, symbols, without_amp

POLICIES = ("auto", "native", "fallback")

Choice = Union[Op, str, None]  # An op, its symbol in a graph, or None for the fallback.

_policies: dict[object, str] = {}  # One for each open block. The latest holds.


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses how ops run inside a `with` block, in every thread of the process.

    "auto" takes a kernel where there is one, "native" raises rather than falls back, and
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
    backend: str  # "fallback", or a name such as "cpu-avx512".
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


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"mindspore_fused runs on its slower fallback: {cause}", RuntimeWarning, 2)


def _current_backend() -> Backend | str:
    """Or why every op takes its fallback now."""
    if policy() == "fallback":
        return 'the backend is set to "fallback"'
    backend = devices.backend_for(devices.current_device())
    return str(backend) if isinstance(backend, Unavailable) else backend


def why_no_kernels() -> str | None:
    backend = _current_backend()
    return backend if isinstance(backend, str) else None


def _decide(kernel: Kernel, tensors: Sequence[Any]) -> Backend | str:
    """The backend, or the reason to fall back."""
    backend = _current_backend()
    if isinstance(backend, str):
        if policy() == "auto":
            _warn_once(backend)
        return backend
    # Comparing dtypes is slow, and a long list holds few distinct ones.
    dtypes = {id(dtype): dtype for dtype in [t.dtype for t in tensors if t is not None]}
    if ms.float64 in dtypes.values():
        return "the kernels compute in float32, and an argument is float64"
    refusal = backend.refusal(kernel, tensors)
    if refusal is None and backend.first_use:
        refusal = backend.first_use.fault(kernel, tensors)
    return refusal or backend


def choose(kernel: Kernel, tensors: Sequence[Any]) -> Choice:
    """What runs `kernel` on these tensors. For staged code."""
    if kernel.writes and is_tracing():
        raise RuntimeError(
            'a trace would run this update twice: use capture_mode="ast", the default'
        )
    decision = _decide(kernel, tensors)
    if _dry_run.is_active:
        if isinstance(decision, str):
            return partial(_stop, Explanation("fallback", decision))
        return partial(_stop, Explanation(decision.name, f"its {kernel.name} kernel fits the call"))
    if isinstance(decision, Backend):
        return decision.bind_eager(kernel) if is_eager() else symbol_for(decision.bind(kernel))
    if policy() == "native":
        raise RuntimeError(f'the backend is "native", but {kernel.name} cannot run: {decision}')
    return None


def dispatch(op: Choice, fallback: Callable[..., Any], *args: Any) -> Any:
    """Calls what `choose` chose. A fallback takes the arguments of its kernel."""
    if op is None:
        return without_amp(fallback, *args)
    return without_amp(getattr(symbols, op) if isinstance(op, str) else op, *args)
