from unittest import mock

import msgspec
import numpy as np
import pytest
from matplotlib.figure import Figure

from mindspore_fused.benchmark import charts
from mindspore_fused.benchmark.results import Run
from tests.benchmark.runs import result, run_of


@pytest.fixture
def drawn(tmp_path):
    def axes(*results):
        with mock.patch.object(
            Figure, "savefig", autospec=True, side_effect=Figure.savefig
        ) as save:
            charts.of_run(msgspec.convert(run_of(*results), Run), tmp_path / "chart.svg")
        return save.call_args.args[0].axes

    return axes


def test_bars_have_the_ratio_and_its_range(drawn):
    (axes,) = drawn(result(ms={"fused eager": [1, 2, 3], "stock eager": [4, 6, 8]}))
    ((bar,), (errors,)) = axes.patches, axes.collections
    assert bar.get_x() + bar.get_width() == pytest.approx(3)
    assert errors.get_segments()[0][:, 0] == pytest.approx([5 / 2.5, 7 / 1.5])


def test_two_rounds_have_no_error_bar(drawn):
    (axes,) = drawn(result(ms={"fused eager": [1, 3], "stock eager": [4, 8]}))
    assert axes.collections[0].get_segments()[0][:, 0] == pytest.approx([3, 3])


def test_without_a_rival_bars_have_the_time(drawn):
    (axes,) = drawn(result(ms={"fused eager": [1, 2, 3]}))
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([2])


def test_a_sweep_is_lines_in_order_of_size(drawn):
    def at(op, rows):
        return result(op, (rows, 8), ms={"fused eager": [rows, 2 * rows, 3 * rows]})

    panels = drawn(*(at(op, rows) for op in ("gelu", "swiglu") for rows in (16, 1, 4)))
    assert [axes.get_title() for axes in panels] == ["gelu", "swiglu"]
    for axes in panels:
        ((line, _, (errors,)),) = axes.containers
        assert np.float64(line.get_xydata()) == pytest.approx(np.outer([1, 4, 16], [8, 2]))
        assert errors.get_segments()[0][:, 1] == pytest.approx([1.5, 2.5])
        assert axes.get_xticklabels()[0].get_text() == "1x8 *"
        assert axes.get_xlabel() == "* wide spread"


@pytest.mark.parametrize(
    "shapes", [[(8, 64), (64, 16)], [(8,), (8, 8)], [(8,), (8,)], [(0,), (8,)]]
)
def test_unrelated_shapes_are_bars(drawn, shapes):
    (axes,) = drawn(*(result(shape=shape) for shape in shapes))
    assert len(axes.patches) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sizes", [[], [4], [4, 8]])
def test_nothing_was_timed(drawn, sizes):
    (axes,) = drawn(*(result(shape=(size,), ms={}, faults={"fused": "no"}) for size in sizes))
    labels = [label.get_text() for label in axes.get_xticklabels() + axes.get_yticklabels()]
    assert any("fused fails" in label for label in [*labels, axes.get_xlabel()]) == bool(sizes)
