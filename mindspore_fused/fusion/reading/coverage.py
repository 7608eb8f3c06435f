"""From one call that matches, finds all that are known to: other sizes, ranks, dtypes and modes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

from mindspore_fused.fusion._plans import Attention, Cover, Gelu, LayerNorm
from mindspore_fused.fusion.reading import attention, rows
from mindspore_fused.fusion.reading.calls import ANY_RANK, FREE, Call, Operand
from mindspore_fused.fusion.reading.graph import Unreadable
from mindspore_fused.fusion.reading.reader import Reader
from mindspore_fused.fusion.reading.views import Mismatch

_ROW_DTYPES = ("float32", "float16", "bfloat16")
# A pattern, and a call that tests it: all the sizes that it leaves free are different there.
Widening = tuple[Call, Call]


def _holds(reader: Reader, pattern: Call, other: Call, is_same: Callable[[Call], bool]) -> bool:
    try:
        return is_same(other) and reader.takes_one_path(pattern)
    except (Unreadable, Mismatch):
        return False


def _widest(
    reader: Reader, call: Call, widenings: Iterator[Widening], is_same: Callable[[Call], bool]
) -> Widening:
    return next((pair for pair in widenings if _holds(reader, *pair, is_same)), (call, call))


def _with(call: Call, names: Any, **changes: Any) -> Call:
    return {name: v._replace(**changes) if name in names else v for name, v in call.items()}


def row_covers(reader: Reader, call: Call) -> list[Cover]:
    floats = [n for n, v in call.items() if isinstance(v, Operand) and v.dtype in _ROW_DTYPES]
    call = _with(call, floats, dtype="float32")
    plan = rows.match(reader.pure_graph(call, widened=True))

    def is_same(other: Call, **options: bool) -> bool:
        return rows.computes(reader.pure_graph(other, **options), plan)

    widenings = _row_widenings(call, plan)
    pattern, _ = _widest(reader, call, widenings, lambda c: is_same(c, widened=True))
    mode: bool | None = False
    with suppress(Unreadable, Mismatch):
        if not reader.asks_if_training or is_same(call, training=True, widened=True):
            mode = None

    covers, faults = [], []
    for dtype in _ROW_DTYPES:
        typed = _with(call, floats, dtype=dtype)
        try:
            if not is_same(typed):
                raise Mismatch(f"its formula differs in {dtype}")
            eager = reader.confirm(typed, plan, rows.meaning)
        except (Unreadable, Mismatch) as fault:
            faults.append(fault)
            continue
        compiled = reader.graph(typed).output.dtype
        covers += [Cover(_with(pattern, floats, dtype=dtype), plan, eager, compiled, mode)]
    if all(
        cover.call[plan.operands[0]].dtype == "bfloat16" for cover in covers
    ):  # It ran no probe.
        raise faults[0]
    return covers


def _row_widenings(call: Call, plan: Gelu | LayerNorm) -> Iterator[Widening]:
    *leading, width = call[plan.operands[0]].shape
    has_weights = isinstance(plan, LayerNorm) and (plan.weight or plan.bias)
    widths = [(width, width)] if has_weights else [(FREE, width + 7), (width, width)]
    ranks: list[tuple[Any, Any]] = [((ANY_RANK,), () if leading else (2, 3))]
    ranks += [((FREE,) * len(leading), tuple(4 if size == 5 else 5 for size in leading))]
    for free, sizes in ranks:
        for last, size in widths:
            pattern = _with(call, plan.operands, shape=(*free, last))
            yield pattern, _with(call, plan.operands, shape=(*sizes, size))


def attention_covers(reader: Reader, call: Call) -> list[Cover]:
    plan = attention.match(reader.pure_graph(call))
    if plan.drops_weights or plan.output_dropout:
        raise Mismatch("it drops out even outside training")

    def is_same(other: Call) -> bool:
        return attention.match(reader.pure_graph(other)) == plan

    pattern, small = _widest(reader, call, _attention_widenings(call, plan), is_same)
    for wider, other in _mask_widenings(pattern, small, plan):
        if not _holds(reader, wider, other, is_same):
            break
        pattern = wider
    covers = _in_each_mode(reader, pattern, small)
    if reader.is_under_to_float:  # What it is given then depends on the mode, and on its caller.
        dtype = "float16" if call[plan.operands[0]].dtype == "float32" else "float32"
        floats = [name for name in plan.operands if call[name].dtype in _ROW_DTYPES]
        for names in dict.fromkeys([frozenset(plan.operands[:3]), frozenset(floats)]):
            with suppress(Unreadable, Mismatch):
                typed = [_with(one, names, dtype=dtype) for one in (pattern, small)]
                covers += _in_each_mode(reader, *typed)
    return covers


def _in_each_mode(reader: Reader, pattern: Call, call: Call) -> list[Cover]:
    graph = reader.pure_graph(call)
    plan = attention.match(graph)
    dtypes = reader.confirm(call, plan, attention.meaning), graph.output.dtype
    if not reader.asks_if_training:
        return [Cover(pattern, plan, *dtypes)]
    covers = [Cover(pattern, plan, *dtypes, False)]
    with suppress(Unreadable, Mismatch):
        trained = attention.match(reader.pure_graph(call, training=True))
        if trained._replace(drops_weights=False, output_dropout=()) == plan:
            covers.append(Cover(pattern, trained, *dtypes, True))
    return covers


def _attention_widenings(call: Call, plan: Attention) -> Iterator[Widening]:
    """The batch, the lengths, or both are free."""
    roles = dict.fromkeys(plan.operands[:3], plan.layout[:2] + "W")
    if plan.mask:
        rank = len(call[plan.operands[3]].shape)
        roles[plan.operands[3]] = "".join(
            "BHSS"[axis] for axis in plan.mask.axes or range(4 - rank, 4)
        )
    batch, length = (call[plan.operands[0]].shape[plan.layout.index(role)] for role in "BS")

    def resized(free: str, size_for: Callable[[str, int], int]) -> Call:
        shapes = {
            name: tuple(
                size_for(role, n) if role in free else n for role, n in zip(axes, call[name].shape)
            )
            for name, axes in roles.items()
        }
        return {
            name: v._replace(shape=shapes[name]) if name in shapes else v
            for name, v in call.items()
        }

    def other(role: str, size: int) -> int:
        if role == "B":
            return (3 if batch == 2 else 2) if size == batch else size
        # A mask's 1 stays, and the keys' length stays apart from the queries'.
        return (
            (7 if size != 7 else 5)
            if size == length
            else (11 if size != 11 else 9)
            if size > 1
            else 1
        )

    for free in ("BS", "B", "S"):
        yield resized(free, lambda _, __: FREE), resized(free, other)


def _mask_widenings(pattern: Call, call: Call, plan: Attention) -> Iterator[Widening]:
    """Any mask of rank 4, then any at all. A reshape that happens to do nothing leaves no op."""
    if not plan.mask or plan.mask.axes:
        return
    query, key = (call[name].shape for name in plan.operands[:2])
    batch, along = map(plan.layout.index, "BS")
    scores = (query[batch], plan.heads, query[along], key[along])
    for free, shape in (((FREE,) * 4, scores), ((ANY_RANK,), scores[2:])):
        yield (
            _with(pattern, plan.operands[3:], shape=free),
            _with(call, plan.operands[3:], shape=shape),
        )
