import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion import converted
from tests.fusion import converted_attention as cells
from tests.fusion.converted_attention import KEPT, MASK, X
from tests.fusion.edits import assert_alike, beside_dense
from tests.numeric import exact, normal

pytestmark = pytest.mark.without_queues


def inputs(*shape):
    return normal(np.random.default_rng(1), shape)


def results(cell, args):
    out = cell(*args)
    step = ms.ops.GradOperation(get_all=True, get_by_list=True, sens_param=True)
    pull = inputs(*out.shape).astype(out.dtype)
    dargs, dweights = step(cell, ms.ParameterTuple(cell.trainable_params()))(*args, pull)
    return [out, *dargs, *dweights]


@pytest.mark.parametrize(
    ("make", "args", "needs_example", "tolerance"),
    [
        (converted.Attention, (inputs(3, 9, 12),), False, 2e-5),
        (cells.FromOnnx, (inputs(4, 5, 12), inputs(4, 1, 5, 5)), False, 4e-3),
        (cells.FixedBatch, (inputs(3, 4, 12),), True, 4e-3),
        (cells.WithDense, (inputs(1, 9, 12),), False, 2e-5),
        (cells.WithDense, (X, MASK), False, 2e-5),
        (cells.Cross, (inputs(2, 3, 12), X, KEPT), False, 2e-5),
        (cells.SequenceFirst, (X,), False, 2e-5),
    ],
)
def test_results_and_gradients_stay(mode, make, args, needs_example, tolerance):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    want = results(make(), args)
    ms.set_context(mode=mode)
    cell = make()
    report = msf.fuse(cell, example_inputs=args if needs_example else None)
    assert (beside_dense(report), report.skipped) == ([""], {})
    layout = "SBHD" if make is cells.SequenceFirst else "BSHD"
    with BEST_CPU.running(f"Attention{layout}", f"AttentionGrad{layout}"):
        got = results(cell, args)
        assert got[0].dtype == want[0].dtype
        assert_alike(got, exact(want), tolerance)


@pytest.mark.with_queues
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (cells.FixedBatch, "pass example_inputs"),
        (cells.Interleaved, "splits or joins its heads"),
        (cells.Untransposed, "splits or joins its heads"),
        (cells.OverQueries, "not over the keys"),
    ],
)
def test_left_alone(make, reason):
    report = msf.fuse(make())
    assert not beside_dense(report)
    assert reason in report.skipped[""]


@pytest.mark.parametrize(
    ("make", "example", "other"),
    [
        (cells.FromOnnx, (X, MASK), (inputs(1, 10, 12), MASK)),  # It cuts the sequence in two.
        (cells.WithDense, (X, MASK), (X, MASK < 0)),
        (cells.Windowed, (X,), (inputs(2, 31, 12),)),
        (cells.Recent, (X,), (inputs(2, 40, 12),)),
        (cells.AsLongAsTheQueries, (X, X), (X, inputs(2, 9, 12))),
        (cells.ScaledByLength, (X,), (inputs(2, 6, 12),)),
    ],
)
def test_call_that_was_not_confirmed_runs_the_original(make, example, other):
    cell = make()
    for child in cell.cells():
        msf.fuse(child)  # Our Dense adds up in another order than stock's.
    want = exact(cell(*other))
    assert list(msf.fuse(cell, example_inputs=example).fused) == [""]
    with BEST_CPU.running("AttentionBSHD"):
        cell(*example).asnumpy()
    assert (exact(cell(*other)) == want).all()


def test_under_to_float(mode):
    stock, cell = cells.WithDense().to_float(ms.float16), cells.WithDense()
    msf.fuse(cell)
    want = stock(X, MASK)
    with BEST_CPU.running("AttentionBSHD"):
        got = cell.to_float(ms.float16)(X, MASK)
        assert got.dtype == want.dtype
        assert_alike([got], [exact(want)], 1e-2)


def test_dropout_in_training(mode):
    cell = cells.WithDense(0.5, 0.25)
    want = exact(cell(X))
    assert "attention_dropout=False" in msf.fuse(cell).dropout[""]
    count = BEST_CPU.backend.launches("AttentionBSHD")
    cell.set_train()(X).asnumpy()
    assert BEST_CPU.backend.launches("AttentionBSHD") == count

    report = msf.fuse(cell, attention_dropout=False)
    assert "turned off" in report.dropout[""]
    with BEST_CPU.running("AttentionBSHD"):
        got = exact(cell(X))
    assert 0 < (got == 0).mean() < 0.5  # The result's dropout stays.
    assert_alike([ms.Tensor(got * 0.75)], [np.where(got == 0, 0, want)], 2e-5)
    report.undo()
    assert "attention_dropout=False" in msf.fuse(cell).dropout[""]


def test_undoing_an_earlier_fuse_brings_the_dropout_back():
    cell = cells.WithDense(0.5, 0.0)
    first = msf.fuse(cell)
    msf.fuse(cell, attention_dropout=False)
    assert (exact(cell.set_train()(X)) == exact(cell(X))).all()
    first.undo()
    assert "attention_dropout=False" in msf.fuse(cell.set_train(False)).dropout[""]
    assert (exact(cell.set_train()(X)) != exact(cell(X))).any()
