"""What a call or a bprop must know of the recording that is under way."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, ops

from mindspore_fused._runtime.private_apis import jit_context, pynative_executor
from mindspore_fused._runtime.staging import is_eager


def is_differentiating() -> bool:
    """Whether eager autograd is recording."""
    return bool(pynative_executor.requires_grad())


def is_tracing() -> bool:
    """Whether `ms.jit(capture_mode="trace")` is recording eager calls."""
    return jit_context() is not None


def is_constant(tensor: Tensor) -> bool:
    """In a bprop: whether nobody wants this gradient. A graph drops unused ops by itself."""
    return is_eager() and not getattr(tensor, "_requires_grad", True)


def no_gradient(given: Any) -> Tensor | None:
    """In a bprop, for an input that has none. A graph cannot add up Nones for a Tensor."""
    return None if given is None or is_eager() else ops.zeros_like(given)
