"""Eager calls of the CPU kernels, which stay on the caller's thread."""

from unittest import mock

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused import ops
from mindspore_fused._runtime import autograd, between_kernels
from mindspore_fused._runtime.direct import empty_array
from tests import reference
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, gradients, normal, tensor
from tests.processes import python


def test_a_tensor_that_awaits_its_values_gets_them():
    fours = ms.common.initializer.Constant(4)
    first, second = (ms.common.initializer.initializer(fours, (2, 2)) for _ in range(2))
    with BEST_CPU.running("Dense", "GlobalNorm"):
        assert ops.dense(tensor([1, 1]), first).asnumpy().tolist() == [8, 8]
        assert ops.global_norm([second]) == 8


IS_QUIET = """
import time
from pathlib import Path

def wake_ups():
    time.sleep(0.2)  # The queue spins before it sleeps.
    tasks = Path("/proc/self/task").iterdir()
    queues = [task for task in tasks if "backend_queue" in (task / "comm").read_text()]
    lines = [line for task in queues for line in (task / "status").read_text().splitlines()]
    return [line for line in lines if line.startswith("voluntary")]

def is_quiet(call):
    call()
    before = wake_ups()
    call()
    return wake_ups() == before
"""


def test_every_op_leaves_the_queue_asleep():
    done = python(f"""{IS_QUIET}
from mindspore_fused._catalog import OPS
x, y, row = (ms.Parameter(np.ones(shape, "f")) for shape in ((4, 4), (4, 4), (4,)))
heads, velocity = ms.Tensor(np.ones((1, 1, 4, 8), "f")), ms.Parameter(np.ones((4, 4), "f"))
labels = ms.Tensor(np.arange(4))
arguments = dict(
    attention=(heads, heads, heads),
    bias_gelu=(x, row),
    clip_and_accumulate=([x], [y], 1.0),
    clip_by_global_norm=([x, y],),
    cross_entropy=(x, labels),
    dense=(x, y, row),
    ema_update=([x], [y], 0.5),
    gated_activation=(x, y),
    gelu=(x,),
    global_norm=([x, y],),
    lars_update=([x], [y], [velocity], 0.1),
    layer_norm=(x, 4, row, row),
    linear_cross_entropy=(x, y, labels, row),
    residual_layer_norm=(x, y, row, row),
    residual_rms_norm=(x, y, row),
    rms_norm=(x, row),
    rotary_position_embedding=(heads, heads, heads),
    swiglu=(x, 0),
)
assert not is_quiet(lambda: (x + y).asnumpy())
print([op for op in OPS if not is_quiet(lambda: getattr(msf.ops, op)(*arguments[op]))])
""")
    assert done.stdout.splitlines()[-1] == "[]"


def test_a_fused_block_leaves_the_queue_asleep():
    python(f"""{IS_QUIET}
x, padding = ms.ops.randn(2, 5, 16), ms.ops.zeros((2, 5), ms.bool_)
for norm_first in (False, True):
    layer = ms.nn.TransformerEncoderLayer(16, 2, 8, 0.0, "gelu", 1e-5, True, norm_first)
    twice = lambda: layer(layer(x, None, padding)).asnumpy()
    assert not is_quiet(twice)
    msf.fuse(layer)
    assert is_quiet(twice)
""")


@pytest.mark.parametrize("norm_first", [False, True])
def test_no_gradient_of_a_fused_block_comes_from_the_queue(norm_first):
    """The queue is no witness here: MindSpore's autograd wakes it after each node, for any op."""
    layer = msf.nn.TransformerEncoderLayer(16, 2, 8, 0.0, "gelu", norm_first=norm_first)
    x, dy = (normal(np.random.default_rng(seed), (5, 2, 16)) for seed in (0, 1))
    made, received = [], []
    from_numpy, backward = ms.Tensor.from_numpy, autograd._Recorded.backward

    def making(array):
        made.append(array)
        return from_numpy(array)

    def receiving(ctx, *douts):
        received.extend(dout.data_ptr() for dout in douts if dout is not None)
        return backward(ctx, *douts)

    with (
        BEST_CPU.running("DenseInputGrad", "AttentionGradSBHD"),
        mock.patch.object(ms.Tensor, "from_numpy", making),
        mock.patch.object(autograd._Recorded, "backward", staticmethod(receiving)),
    ):
        received.append(gradients(layer, [x], dy)[0].data_ptr())
    assert len(received) > 12
    assert set(received) <= {received[0], *(array.ctypes.data for array in made)}


def test_results_keep_their_memory_while_anything_holds_it():
    x = normal(np.random.default_rng(0), (300, 200))
    want = reference.gelu(exact(x))[0]
    with BEST_CPU.running("Gelu"):
        array, view, queued = ops.gelu(x).asnumpy(), ops.gelu(x).T, ops.gelu(x) * 1
        weight = ms.Parameter(ms.ops.zeros_like(x), "weight").set_data(ops.gelu(x))
        for _ in range(8):
            ops.gelu(-x)
        assert_all_close([tensor(array), view.T, queued, weight], [want] * 4)


def test_memory_is_reused_and_not_hoarded():
    address = empty_array((2**20,), np.dtype("f")).ctypes.data
    assert empty_array((2**20 - 5,), np.dtype("f")).ctypes.data == address
    done = python("""
        from mindspore_fused._runtime.direct import empty_array
        before = peak_kb()
        for megabytes in range(4, 64):
            empty_array((megabytes << 20,), np.dtype("B")).fill(1)
        print(peak_kb() - before)
    """)
    assert int(done.stdout.split()[-1]) < 3 * 64 * 1024


def test_freed_results_make_room_for_results_of_other_sizes():
    done = python("""
        from mindspore_fused._runtime.direct import empty_array
        def filled(count, size):
            arrays = [empty_array((size,), np.dtype("B")) for _ in range(count)]
            for i, array in enumerate(arrays):
                array.fill(i % 251)
            assert all(a[0] == a[-1] == i % 251 for i, a in enumerate(arrays))
            return arrays
        kept = filled(300, 1_000_000)
        del kept[::2], kept[::-1]
        before = peak_kb()
        filled(100, 3_000_000)
        filled(4000, 70_000)
        print(peak_kb() - before)
    """)
    assert int(done.stdout.split()[-1]) < 16 * 1024


def test_recorded_calls_leak_nothing():
    """MindSpore keeps a kilobyte for each `grad`, so one call is the measure for fifty."""
    done = python("""
        def growth(calls):
            def chain(x):
                for _ in range(calls):
                    x = msf.ops.gelu(x)
                return x
            step, before = ms.grad(chain), peak_kb()
            for _ in range(200):
                step(x).asnumpy()
            return peak_kb() - before
        growth(50)
        print(growth(50) - growth(1))
    """)
    assert int(done.stdout.split()[-1]) < 400  # In kB, so 40 bytes a call would fail.


def test_inputs_that_are_queued_strided_or_not_yet_initialised():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (400, 300)), normal(rng, (300, 300))
    bias = ms.Parameter(ms.common.initializer.initializer("ones", 300), "bias")
    with BEST_CPU.running("Dense"):
        got = ops.dense((x @ weight)[1::2], weight.T, bias)
        assert_close(got, (exact(x) @ exact(weight))[1::2] @ exact(weight) + 1)


def test_a_result_may_be_changed_in_place_under_autograd():
    def function(x):
        y = ops.dense(x, x)
        y += 1
        return y

    with BEST_CPU.running("DenseInputGrad"):
        assert_close(ms.grad(function)(tensor([[1, 2]])), [[2, 4]])


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_gradients_between_kernels(route, used):
    def function(x):
        parts = between_kernels.split(between_kernels.reshape(x, (3, 4)), 2, -1)
        pairs = [between_kernels.fork(part) for part in parts]
        return between_kernels.add(pairs[used[0]][0], pairs[used[-1]][1])

    x, dy = tensor(np.arange(12)), tensor(np.arange(6).reshape(3, 2))
    want = np.zeros((3, 2, 2))
    for part in used[0], used[-1]:
        want[:, part] += exact(dy)
    with route.selected():
        assert_close(function(x), exact(x).reshape(3, 2, 2)[:, [used[0], used[-1]]].sum(1))
        assert_close(gradients(function, [x], dy)[0], want.ravel())
