"""Decides, at each eager call or compilation, whether what was read of a Cell still applies."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, nn

from mindspore_fused._runtime import TensorSpec
from mindspore_fused.fusion._plans import Attention, Cover, CrossEntropy
from mindspore_fused.fusion.reading.calls import (
    ANY_RANK,
    PLAIN_ARGUMENTS,
    TIED,
    Call,
    Operand,
    is_default,
    parameters_of,
)
from mindspore_fused.fusion.reading.recognise import Finding


class Guard:
    """No tuple, which MindSpore's compiler would look into."""

    def __init__(self, cell: nn.Cell, finding: Finding) -> None:
        defaults = parameters_of(cell) or {}
        self.finding, self._parameters = finding, tuple(defaults)
        self._defaults = {name: v for name, v in defaults.items() if isinstance(v, PLAIN_ARGUMENTS)}

    def names(self, count: int, keywords: tuple[str, ...]) -> tuple[str, ...]:
        """Those of `count` arguments, of which the last go by keyword."""
        return (*self._parameters[: count - len(keywords)], *keywords)

    def cover_for(
        self, cell: nn.Cell, names: tuple[str, ...], values: tuple[Any, ...]
    ) -> Cover | str:
        """Or why there is none."""
        holders = self.finding.holders(cell)
        if holders is None:
            return "it has changed since it was fused. Call fuse again"
        given = {
            name: value
            for name, value in zip(names, values)
            if name not in self._defaults or not is_default(value, self._defaults[name])
        }
        for cover in self.finding.covers if len(set(names)) == len(values) else ():
            if _admits(cover, given) and _is_in_mode(holders, cover.training):
                return cover
        return "fuse did not confirm a call like this one. Pass it as example_inputs"

    def is_current(self, cell: nn.Cell, examples: list[Call]) -> bool:
        """Whether reading the Cell again would add nothing."""
        covers = self.finding.covers
        is_covered = all(any(_admits(cover, call) for cover in covers) for call in examples)
        return is_covered and self.finding.holders(cell) is not None


def _is_in_mode(holders: list[Any], training: bool | None) -> bool:
    cells = (holder for holder in holders if isinstance(holder, nn.Cell))
    return training is None or all(cell.training == training for cell in cells)


def _is_like(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Operand):
        return isinstance(value, (Tensor, TensorSpec, Operand)) and wanted.admits(value)
    return is_default(value, wanted)


def _admits(cover: Cover, given: dict[str, Any]) -> bool:
    if given.keys() != cover.call.keys():
        return False
    if not all(_is_like(given[name], wanted) for name, wanted in cover.call.items()):
        return False
    if isinstance(cover.plan, CrossEntropy):  # The Cell's own code might broadcast the target.
        sizes = zip(*[given[name].shape for name in cover.plan.operands])
        return all(a == b or min(a, b) < 0 for a, b in sizes)
    if not isinstance(cover.plan, Attention):
        return True
    paired = [zip(cover.call[name].shape, given[name].shape) for name in cover.plan.operands]
    tied = {size for pairs in paired for wanted, size in pairs if wanted == TIED}
    return len(tied) <= 1 and _fit_together(cover.plan, given)


def _fit_together(plan: Attention, given: dict[str, Any]) -> bool:
    """The Cell's own code would broadcast where the op does not."""
    key, value, *mask = (given[name].shape for name in plan.operands[1:])
    scores = tuple(plan.scores(given).values())
    pairs = [(scores[0], key[plan.layout.index("B")]), *zip(key[:2], value[:2])]
    if plan.mask:
        if len(mask[0]) > 4 or mask[0] == (ANY_RANK,):
            return False
        axes = plan.mask.axes_at(len(mask[0]))
        pairs += [(size, scores[axis]) for axis, size in zip(axes, mask[0]) if size != 1]
    return all(a == b or min(a, b) < 0 for a, b in pairs)
