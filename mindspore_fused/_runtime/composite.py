"""A function of MindSpore's own ops whose gradient is not left to autograd."""

from __future__ import annotations

from functools import cache
from typing import Any

from mindspore_fused._runtime.autograd import is_differentiating
from mindspore_fused._runtime.choice import Choice
from mindspore_fused._runtime.fixed_arity import with_fixed_arity
from mindspore_fused._runtime.kernel import Op
from mindspore_fused._runtime.private_apis import custom_vjp
from mindspore_fused._runtime.staging import is_eager, staged, symbol_for, symbols


def _looked_up_late(function: Op) -> Op:
    """A graph parses at once all that a Cell with a bprop can reach, even its eager branches.

    It fails on some of those, and can lose the functions that other code calls too.
    """

    @staged
    def name() -> str:
        return symbol_for(function)

    def call(*args: Any) -> Any:
        return getattr(symbols, name())(*args)

    return call


@cache
def _as_cell(forward: Op, bprop: Op) -> Op:
    cell = custom_vjp(_looked_up_late(forward))
    cell.defbwd(with_fixed_arity(_looked_up_late(bprop), bprop.__code__.co_argcount))
    return cell


def with_bprop(forward: Op, bprop: Op) -> Choice:
    """For staged code, like `choose`. `bprop` takes `(*inputs, out, dout)`."""
    if not is_eager():
        return symbol_for(_as_cell(forward, bprop))
    return _as_cell(forward, bprop) if is_differentiating() else forward
