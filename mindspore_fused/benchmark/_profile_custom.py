"""Which of our kernels each `ops.Custom` of a profile ran.

MindSpore's profiler calls them all "Custom". It does give the shapes of their inputs, and the
library counts each kernel's launches. Kernels that these cannot tell apart stay together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from mindspore_fused._catalog import SIGNATURES
from mindspore_fused._catalog._signature import Argument, Shape, Signature
from mindspore_fused._runtime.timeline import InputShapes, Span

FOREIGN = "Custom"  # Somebody else's.
_ANY_RANK = (-2,)


def kernels_of(spans: Sequence[Span], launches: Mapping[str, int]) -> list[set[str]]:
    """For each span, what it may have run, given how often each kernel ran in all of them."""
    counts = +Counter({**launches, FOREIGN: len(spans) - sum(launches.values())})
    ours = counts.keys() - {FOREIGN}

    @cache
    def fitting(shapes: InputShapes, is_backward: bool) -> set[str]:
        found = {name for name in ours if not shapes or _takes(SIGNATURES[name], shapes)}
        gradients = {name for name in found if is_backward and "Grad" in name}
        return ((gradients or found) | (counts.keys() - ours)) or ours

    choices = [fitting(span.shapes, span.name.startswith("Gradients/")) for span in spans]
    while True:  # A kernel whose launches are all placed is no choice for any other span.
        placed = Counter(name for names in choices if len(names) == 1 for name in names)
        spent = {name for name, count in placed.items() if count >= counts[name]}
        fewer = [names - spent or names for names in choices]
        if fewer == choices:
            return choices
        choices = fewer


def _takes(signature: Signature, shapes: InputShapes) -> bool:
    # A graph orders an update by one more input.
    may_be_ordered = signature.is_update and shapes[-1] is None
    return _fits(signature, shapes) or (may_be_ordered and _fits(signature, shapes[:-1]))


def _fits(signature: Signature, shapes: InputShapes) -> bool:
    """Mostly by ranks. A negative size is dynamic."""
    slots = signature.flat_inputs(signature.list_length(len(shapes)))
    if len(slots) != len(shapes):
        return False
    inputs = {slot.name: shape for slot, shape in zip(slots, shapes)}
    ranks: dict[str, int] = {}  # Of the starred names among the axes.

    def may_have(argument: Argument, shape: Shape | None) -> bool:
        if shape is None:
            return argument.is_optional or argument.role == "setting"
        if argument.is_list or shape == _ANY_RANK:
            return True
        if argument.role == "setting":
            return len(shape) <= 1
        if argument.like and not argument.dims:
            model = inputs[argument.like] or ()
            return shape == model or min(shape + model, default=0) < 0
        axes = argument.dims.split()
        starred = [axis for axis in axes if axis.startswith("*")]
        spare = len(shape) - (len(axes) - len(starred))
        if len(starred) == 1:
            return 0 <= spare == ranks.setdefault(starred[0], spare)
        return spare >= 0 if starred else spare == 0

    return all(may_have(slot.argument, shape) for slot, shape in zip(slots, shapes))
