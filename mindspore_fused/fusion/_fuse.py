"""Walks a model, and applies what the rules and the reading of its other Cells decide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mindspore import Tensor, nn

from mindspore_fused import nn as fused_nn
from mindspore_fused._runtime import forget_graphs, has_cpu_kernels, narrow_products
from mindspore_fused.fusion import _products
from mindspore_fused.fusion._change import (
    SKIPS_DROPOUT,
    Change,
    Fused,
    Outcome,
    Skip,
    original_class,
    skips_dropout,
)
from mindspore_fused.fusion._cpu_gaps import gaps_in
from mindspore_fused.fusion._planned import Planned
from mindspore_fused.fusion._report import Report
from mindspore_fused.fusion._rules import changes_for
from mindspore_fused.fusion._unknown_cells import UnknownCells
from mindspore_fused.fusion.mindone import is_whole_model
from mindspore_fused.fusion.reading.examples import calls_in
from mindspore_fused.ops._checks import is_narrow

_DROPS = "in training it keeps attention off the kernel. attention_dropout=False turns it off"
_DROPS_NO_MORE = "turned off for the attention weights, so that the kernel runs in training"


def fuse(
    model: nn.Cell,
    *,
    example_inputs: Any = None,
    attention_dropout: bool = True,
    compute_dtype: Any = None,
) -> Report:
    """Makes the cells that it recognises run on the fused ops, in place.

    `example_inputs` is the model's arguments: a Tensor, a tuple, or a dict of keywords. It tells
    the shapes that a cell's code does not. `attention_dropout=False` turns off the dropout of the
    attention weights in fused cells, so that the kernel runs in training too.
    `compute_dtype=ms.bfloat16` rounds the factors of their products on CPU, and `ms.float32` ends
    that.
    """
    if not isinstance(model, nn.Cell):
        raise TypeError(f"model must be a Cell, not {type(model).__name__}")
    if not isinstance(example_inputs, (type(None), Tensor, tuple, list, Mapping)):
        kind = type(example_inputs).__name__
        raise TypeError(f"example_inputs must be a Tensor, a tuple or a dict, not {kind}")
    if not isinstance(attention_dropout, bool):
        raise TypeError(f"attention_dropout must be a bool, not {type(attention_dropout).__name__}")
    narrows = is_narrow(compute_dtype)
    report, cells = Report(), list(model.cells_and_names())
    try:
        ruled = _apply_rules(report, cells)
        report.will_fail = gaps_in(cells)
        report._classes |= {
            n: original_class(c).__name__ for n, c in cells if n in report.will_fail
        }
        # After the rules, without which a model of `mint` cells cannot run on a CPU.
        examples = {} if example_inputs is None else _examples(report, model, example_inputs)
        ruled |= {id(cell) for _, cell in cells if _is_done(cell, examples.get(id(cell), []))}
        unknown = UnknownCells(ruled, examples)
        unknown.visit(model)
        for name, cell in cells:
            if id(cell) in unknown.outcomes:
                _record(report, name, cell, unknown.outcomes[id(cell)])
            # After the reading, for which a dense layer is a part of the Cell around it.
            elif id(cell) not in ruled and (outcome := _products.change_for_layer(cell)):
                _record(report, name, cell, outcome)
            _settle_dropout(report, name, cell, attention_dropout)
        if compute_dtype is not None:
            _settle_precision(report, [cell for _, cell in cells], narrows)
    except BaseException:
        report.undo()
        raise
    report._sort([name for name, _ in cells])
    if report._originals:
        forget_graphs([cell for cell, _ in report._originals])
    return report


def _apply_rules(report: Report, cells: list[tuple[str, nn.Cell]]) -> set[int]:
    """Returns the ids of the Cells that a rule spoke of."""
    ruled = set()
    for name, cell in cells:
        for attribute, outcome in changes_for(cell):
            _record(report, name, cell, outcome, attribute)
            if not attribute:
                ruled.add(id(cell))
    return ruled


def _examples(report: Report, model: nn.Cell, inputs: Any) -> dict[int, list[Any]]:
    try:
        return calls_in(model, inputs)
    except ValueError as error:
        if not report.will_fail:
            raise
        raise ValueError(f"{next(iter(report.will_fail.values()))}, since {error}") from error


def _is_done(cell: nn.Cell, examples: list[Any]) -> bool:
    if isinstance(cell, Planned):
        return bool(vars(cell)["_fused_guard"].is_current(cell, examples))
    if is_whole_model(cell):  # Its code names every loss that mindone has.
        return True
    is_ours = type(cell).__module__.startswith("mindspore_fused.")
    return is_ours and not _products.is_dense_layer(cell)


def _record(
    report: Report, name: str, cell: nn.Cell, outcome: Outcome, attribute: str = ""
) -> None:
    path = ".".join(filter(None, (name, attribute)))
    report._classes[path] = ".".join(filter(None, (original_class(cell).__name__, attribute)))
    if isinstance(outcome, Skip):
        report.skipped[path] = outcome.reason
    else:
        report._change(cell, outcome)
        report.fused[path] = outcome.description


def _settle_dropout(report: Report, name: str, cell: Any, is_kept: bool) -> None:
    if type(cell) is fused_nn.MultiheadAttention and cell.dropout > 0:
        turned_off: dict[str, Any] = {"dropout": 0.0}
    elif isinstance(cell, Fused) and cell._fused_drops() and not skips_dropout(cell):
        turned_off = {SKIPS_DROPOUT: True}  # Its Dropout may serve the result too, so it stays.
    else:
        return
    report._classes[name] = original_class(cell).__name__
    report.dropout[name] = _DROPS if is_kept else _DROPS_NO_MORE
    if not is_kept:
        report._change(cell, Change("", None, turned_off))


def _settle_precision(report: Report, cells: list[nn.Cell], narrows: bool) -> None:
    if narrows and not has_cpu_kernels():
        report._precision = "compute_dtype was left out: only the CPU kernels can gain from it"
        return
    for cell in cells:
        if change := _products.change_of_precision(cell, narrows):
            report._change(cell, change)
    if narrows:
        count = sum(map(_products.has_products, cells))
        how = narrow_products() if count else "no fused cell has a product"
        report._precision = f"bfloat16 factors in {count} cell{'s' * (count != 1)}: {how}"
