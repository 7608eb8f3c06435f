"""From one call that matches, finds all that are known to: other sizes, ranks, dtypes and modes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from mindspore_fused.fusion._plans import Attention, Cover, RowPlan, weights_of
from mindspore_fused.fusion.reading import attention, cross_entropy, rows
from mindspore_fused.fusion.reading.calls import ANY_RANK, FREE, TIED, Call, Operand
from mindspore_fused.fusion.reading.graph import Graph, Unreadable
from mindspore_fused.fusion.reading.reader import Reader
from mindspore_fused.fusion.reading.views import Mismatch

_DTYPES = ("float32", "float16", "bfloat16")
# `x[:, :512]` does nothing to a short input, and then leaves no op. Such a call is only compiled.
_HUGE = 100_003


class _Widening(NamedTuple):
    """A pattern, and calls that test it: the sizes that it leaves free are different there."""

    pattern: Call
    small: Call
    huge: tuple[Call, ...] = ()


def _holds(reader: Reader, widening: _Widening, is_same: Callable[[Call], bool]) -> bool:
    try:
        is_alike = is_same(widening.small) and reader.takes_one_path(widening.pattern)
        # The compiler would build a constant that has the input's size.
        constants = reader.graph(widening.small).find("Constant") if is_alike else []
        is_light = not any(node.dtype and max(node.shape, default=1) > 1 for node in constants)
        return is_alike and is_light and all(map(is_same, widening.huge))
    except (Unreadable, Mismatch):
        return False


def _widest(
    reader: Reader, call: Call, widenings: Iterator[_Widening], is_same: Callable[[Call], bool]
) -> _Widening:
    return next((w for w in widenings if _holds(reader, w, is_same)), _Widening(call, call))


def _with(call: Call, names: Any, **changes: Any) -> Call:
    return {name: v._replace(**changes) if name in names else v for name, v in call.items()}


def row_covers(reader: Reader, call: Call) -> list[Cover]:
    floats = [n for n, v in call.items() if isinstance(v, Operand) and v.dtype in _DTYPES]
    call = _with(call, floats, dtype="float32")
    first = reader.pure_graph(call, widened=True)
    plan = rows.match(first)

    def is_same(other: Call, training: bool = False) -> bool:
        graph = reader.pure_graph(other, training=training, widened=True)
        shape = other[plan.operands[0]].shape
        if _HUGE in shape:
            return graph.output.shape == shape and _ops(graph) == _ops(first)
        return rows.computes(graph, plan)

    pattern = _widest(reader, call, _row_widenings(call, plan), is_same).pattern
    mode = _mode(reader, lambda: is_same(call, training=True))
    covers, faults = [], []
    for dtype in _DTYPES:
        typed = _with(call, floats, dtype=dtype)
        try:
            graph = reader.pure_graph(typed)
            if not rows.computes(graph, plan):
                raise Mismatch(f"its formula differs in {dtype}")
            dtypes = reader.confirm(typed, plan, rows.meaning), graph.output.dtype
            covers.append(Cover(_with(pattern, floats, dtype=dtype), plan, *dtypes, mode))
        except (Unreadable, Mismatch) as fault:
            faults.append(fault)
    was_probed = any(cover.call[plan.operands[0]].dtype != "bfloat16" for cover in covers)
    if not was_probed:
        raise faults[0]
    return covers


def _mode(reader: Reader, is_same_in_training: Callable[[], bool]) -> bool | None:
    """A Cover's `training`."""
    with suppress(Unreadable, Mismatch):
        if not reader.asks_if_training or is_same_in_training():
            return None
    return False


def cross_entropy_covers(reader: Reader, call: Call) -> list[Cover]:
    first = reader.pure_graph(call)
    plan = cross_entropy.match(first)
    logits, target = plan.operands
    count, classes = call[logits].shape

    def is_same(other: Call, training: bool = False) -> bool:
        graph = reader.pure_graph(other, training=training)
        if _HUGE in other[logits].shape:
            return _ops(graph) == _ops(first)
        return cross_entropy.match(graph) == plan

    def shaped(*shape: int) -> Call:
        resized = _with(call, [logits], shape=shape)
        return _with(resized, [target], shape=shape[: len(call[target].shape)])

    widenings = (
        _Widening(shaped(FREE, free), shaped(count + 2, small), (shaped(_HUGE, huge),))
        for free, small, huge in ((FREE, classes + 7, _HUGE), (classes,) * 3)
    )
    pattern = _widest(reader, call, widenings, is_same).pattern
    mode = _mode(reader, lambda: is_same(call, training=True))
    covers = []
    for dtype in dict.fromkeys([call[target].dtype, *["int32", "int64"] * bool(plan.one_hot)]):
        typed = _with(call, [target], dtype=dtype)
        try:
            if is_same(typed):
                # Large logits would underflow in the Cell's own `log(softmax(x))`.
                eager = reader.confirm(typed, plan, cross_entropy.meaning, scales=(1,))
                dtypes = eager, reader.graph(typed).output.dtype
                covers.append(Cover(_with(pattern, [target], dtype=dtype), plan, *dtypes, mode))
        except (Unreadable, Mismatch):
            if not covers:
                raise
    return covers


def _ops(graph: Graph) -> list[str]:
    return sorted(node.op for node in graph.nodes if node.op not in ("Constant", "Reshape"))


def _row_widenings(call: Call, plan: RowPlan) -> Iterator[_Widening]:
    *leading, width = call[plan.operands[0]].shape
    widths = [] if weights_of(plan) else [(FREE, width + 7, _HUGE)]
    ranks: list[tuple[Any, Any]] = [((ANY_RANK,), () if leading else (2, 3))]
    ranks += [((FREE,) * len(leading), tuple(4 if size == 5 else 5 for size in leading))]

    def shaped(*shape: int) -> Call:
        return _with(call, plan.operands, shape=shape)

    for free, small in ranks:
        for any_width, small_width, huge_width in [*widths, (width,) * 3]:
            sizes = [*leading, width]
            huge = [shaped(*[_HUGE] * len(leading), huge_width)]
            if len(sizes) > 3:  # All at once they would have over 2**63 elements.
                axes = range(len(sizes) - (huge_width == width))
                huge = [shaped(*sizes[:axis], _HUGE, *sizes[axis + 1 :]) for axis in axes]
            yield _Widening(shaped(*free, any_width), shaped(*small, small_width), tuple(huge))


def attention_covers(reader: Reader, call: Call) -> list[Cover]:
    plan = attention.match(reader.pure_graph(call))
    if plan.drops_weights or plan.output_dropout:
        raise Mismatch("it drops out even outside training")

    def is_same(other: Call) -> bool:
        return attention.match(reader.pure_graph(other)) == plan

    widest = _widest(reader, call, _attention_widenings(call, plan), is_same)
    pattern, small = widest.pattern, widest.small
    for wider in _mask_widenings(widest, plan):
        if not _holds(reader, wider, is_same):
            break
        pattern = wider.pattern
    covers = _in_each_mode(reader, pattern, small)
    if reader.is_under_to_float:  # What it is given then depends on the mode, and on its caller.
        dtype = "float16" if call[plan.operands[0]].dtype == "float32" else "float32"
        floats = [name for name in plan.operands if call[name].dtype in _DTYPES]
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


def _resized(call: Call, plan: Attention, **sizes: int) -> Call:
    query, key, value, *mask = plan.operands
    roles = {name: plan.layout[:2].replace("S", "K") + "W" for name in (key, value)}
    roles[query] = plan.layout[:2].replace("S", "Q") + "W"
    if plan.mask:
        axes = plan.mask.axes_at(len(call[mask[0]].shape))
        roles[mask[0]] = "".join("BHQK"[axis] for axis in axes)
    old, resized = plan.scores(call), dict(call)
    for name, letters in roles.items():
        pairs = zip(letters, call[name].shape)
        shape = [sizes[role] if role in sizes and n == old[role] else n for role, n in pairs]
        resized[name] = call[name]._replace(shape=tuple(shape))
    return resized


def _attention_widenings(call: Call, plan: Attention) -> Iterator[_Widening]:
    """The batch, the lengths, or both are free."""
    old = plan.scores(call)
    batch, length = 3 if old["B"] == 2 else 2, 5 if 7 in (old["Q"], old["K"]) else 7
    lengths: list[list[dict[str, int]]] = []  # The pattern's, the small ones and the huge ones.
    if plan.operands[0] not in plan.operands[1:3]:
        pairs = [(FREE, FREE), (length, length + 4), (_HUGE, _HUGE + 2), (_HUGE + 2, _HUGE)]
        lengths.append([{"Q": queries, "K": keys} for queries, keys in pairs])
    if old["Q"] == old["K"]:
        lengths.append([{"Q": size, "K": size} for size in (TIED, length, _HUGE)])
    fixed: list[dict[str, int]] = [{}] * 4
    batches = [{"B": size} for size in (FREE, batch, _HUGE, _HUGE)]
    choices = [(batches, one) for one in (*lengths, fixed[:3])] + [(fixed, one) for one in lengths]
    for choice in choices:
        pattern, small, *huge = [_resized(call, plan, **b, **s) for b, s in zip(*choice)]
        yield _Widening(pattern, small, tuple(huge))


def _mask_widenings(widest: _Widening, plan: Attention) -> Iterator[_Widening]:
    """Any mask of rank 4, then any at all. A reshape that happens to do nothing leaves no op."""
    if plan.mask and not plan.mask.axes:
        call, mask = (*widest.huge, widest.small)[0], plan.operands[3:]
        scores = tuple(plan.scores(call).values())
        for free, shape in (((FREE,) * 4, scores), ((ANY_RANK,), scores[2:])):
            yield _Widening(_with(widest.pattern, mask, shape=free), _with(call, mask, shape=shape))
