"""What a call or a bprop must know of the recording that is under way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from mindspore import Tensor, ops

from mindspore_fused._runtime import eager_lock
from mindspore_fused._runtime.private_apis import AutogradFunction, jit_context, pynative_executor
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


def record(
    run: Callable[..., Any], bprop: Callable[..., Any], reads: Sequence[bool], inputs: Sequence[Any]
) -> Any:
    """Calls `run(*inputs)`, whose gradient is `bprop(*inputs, out, dout)`.

    Of the inputs and `out`, that gets only those which it `reads`. Among several results, an unused
    one has the gradient None, except for the first.
    """
    with eager_lock.lock:
        return _Recorded.apply(run, bprop, reads, *inputs)


class _Recorded(AutogradFunction):
    @staticmethod
    def forward(ctx: Any, run: Any, bprop: Any, reads: Sequence[bool], *inputs: Any) -> Any:
        out = run(*inputs)
        results = out if isinstance(out, tuple) else (out,)
        kept = [value if is_read else None for value, is_read in zip(inputs, reads)]
        tensors = [value if isinstance(value, Tensor) else None for value in kept]
        ctx.save_for_backward(*tensors, *(results if reads[-1] else ()))
        ctx.settings = [None if isinstance(value, Tensor) else value for value in kept]
        ctx.bprop, ctx.first_result = bprop, (results[0].shape, results[0].dtype)
        ctx.set_materialize_grads(False)
        ctx.needs_input_grad = ()  # MindSpore 2.10 would never free its own tuple.
        return out

    @staticmethod
    def backward(ctx: Any, first: Any, *others: Any) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.settings)
        inputs = [given if t is None else t for t, given in zip(saved, ctx.settings)]
        first = ops.zeros(*ctx.first_result) if first is None else first
        if others:
            gradients = ctx.bprop(*inputs, saved[count:], (first, *others))
        else:
            gradients = ctx.bprop(*inputs, saved[-1] if saved[count:] else None, first)
        return None, None, None, *gradients
