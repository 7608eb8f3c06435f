"""An update reaches its targets and nothing else, or is refused before anything is written."""

from unittest import mock

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import explain, ops
from mindspore_fused._runtime import targets
from mindspore_fused.ops._copy import copy_into
from tests.backends import BEST_CPU
from tests.numeric import assert_close, exact, parameter, tensor
from tests.raw import launch


def holding(source):
    """As `load_param_into_net` leaves it."""
    return parameter(np.zeros(source.shape), source.dtype).set_data(source)


def ones(*shape, dtype=ms.float32):
    return tensor(np.ones(shape), dtype)


def read_only(folder):
    np.save(folder / "ones.npy", np.ones((2, 3), np.float32))
    return ms.Tensor.from_numpy(np.load(folder / "ones.npy", mmap_mode="r"))


VIEWS = {
    "transposed": lambda: ones(3, 2).T,
    "transposed bfloat16": lambda: ones(3, 2, dtype=ms.bfloat16).T,
    "broadcast": lambda: ones(1, 3).broadcast_to((2, 3)),
    "gaps": lambda: ones(2, 6)[:, ::2],
    "offset": lambda: ones(4, 3)[2:],
    "reshaped": lambda: ones(6).reshape(2, 3),
}
# Each takes its targets from 1 to 2. The sources are strided, as gradients often are.
UPDATES = {
    "ema": lambda t: ops.ema_update(t, [(ones(3, 2) * 3).T] * 2, 0.5),
    "copy": lambda t: copy_into(t, [(ones(3, 2) * 2).T] * 2),
    "lars params": lambda t: ops.lars_update(
        t, [-ones(2, 3)] * 2, [parameter(np.zeros((2, 3))) for _ in t], 1.0, adapt=False
    ),
    "lars velocities": lambda t: ops.lars_update(
        [parameter(np.ones((2, 3))) for _ in t], [ones(2, 3)] * 2, t, 1.0, momentum=1, adapt=False
    ),
}


def assert_refused(update, second, cause):
    first = parameter(np.ones((2, 3)))
    with pytest.raises(ValueError, match=rf"{cause}.*set_data\(p.copy\(\)\)"):
        UPDATES[update]([first, second])
    assert np.all(np.array(exact([first, second])) == 1)
    second.set_data(second.copy())
    UPDATES[update]([first, second])
    assert np.all(np.array(exact([first, second])) == 2)


@pytest.mark.with_queues
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, update, view):
    target = holding(VIEWS[view]())
    with backend.selected():
        if backend.name in ("avx512", "avx2", "baseline") and view in ("offset", "reshaped"):
            UPDATES[update]([parameter(np.ones((2, 3))), target])
            assert_close(target, np.full((2, 3), 2))
        else:
            assert_refused(update, target, r"\[1\] is updated in place, but is a view")


def test_a_reshaped_parameter_is_found_off_the_cpu_too():
    """That rests on `assign` refusing a view, which it does not on MindSpore 2.7."""
    with mock.patch.object(targets, "_is_on_cpu", return_value=False):
        is_found = targets.why_unwritable(holding(VIEWS["reshaped"]())) is not None
        assert is_found != ms.__version__.startswith("2.7.")
        plain = parameter([1, 2])
        assert [targets.why_unwritable(plain) for _ in range(2)] == [None, None]
    assert_close(plain, [1, 2])


@pytest.mark.with_queues
@pytest.mark.parametrize("update", UPDATES)
def test_read_only_memory(backend, update, tmp_path):
    with backend.selected():
        assert_refused(update, holding(read_only(tmp_path)), "read-only memory")


def test_cpu_kernels_refuse_read_only_memory_themselves(cpu_backend, tmp_path):
    """That is what guards a compiled call."""
    read_only(tmp_path)
    mapped, library = (
        np.load(tmp_path / "ones.npy", mmap_mode="r"),
        cpu_backend.backend.entry_points,
    )
    shadows, two = list(np.ones((2000, 2, 3), np.float32)), np.full((2, 3), 2, np.float32)
    assert launch(library, "EmaUpdate", *shadows, mapped, *[two] * 2001, 0.5, two) == 1
    assert "read-only" in library.last_error()
    assert np.all(np.array(shadows) == 1)


def overlapping():
    memory = np.ones(9, np.float32)
    return [holding(ms.Tensor.from_numpy(memory[i : i + 6].reshape(2, 3))) for i in (0, 3)]


@pytest.mark.parametrize("update", UPDATES)
def test_targets_that_share_memory(backend, update):
    first = parameter(np.ones((2, 3)))
    for pair in ([first, holding(first)], overlapping()):
        with backend.selected(), pytest.raises(ValueError, match=r"\[.\].* shares memory with"):
            UPDATES[update](pair)
        assert np.all(np.array(exact(pair)) == 1)


def test_a_target_that_another_entry_reads(backend):
    a, b, (c, d) = parameter([1]), parameter([2]), overlapping()
    with backend.selected():
        with pytest.raises(ValueError, match=r"shadows\[0\].*shares memory with params\[1\]"):
            ops.ema_update([a, b], [tensor([5]), holding(a)], 0.5)
        with pytest.raises(ValueError, match=r"shadows\[0\].*shares memory with params\[0\]"):
            ops.ema_update([c], [d], 0.5)
        with pytest.raises(ValueError, match=r"(params|velocities)\[0\].*shares memory"):
            ops.lars_update([a], [tensor([1])], [holding(a)], 1.0)
    assert exact([a, b]) == [1, 2]


def test_kernels_refuse_an_overlap_themselves(native_backend):
    with native_backend.selected():
        library, memory = native_backend.backend.entry_points, np.ones(9, np.float32)
        other = np.zeros(6, np.float32)
        for shadows, params in [
            ((memory[:6], memory[3:]), (other, other)),
            ((memory[:6], other), (memory[3:], other)),
        ]:
            assert launch(library, "EmaUpdate", *shadows, *params, 0.5, other) == 1
            assert "shares memory with" in library.last_error()
    assert np.all(memory == 1)


def test_teacher_and_student_from_one_dict(backend):
    student = parameter([1])
    teacher = holding(student)
    with backend.selected(), pytest.raises(ValueError, match="nothing to average"):
        ops.ema_update([teacher], [student], 0.5)


def test_teacher_that_shares_a_part(backend):
    student = [parameter([1]), parameter([2])]
    teacher = [holding(student[0]), parameter([0])]
    with backend.running("EmaUpdate"):
        explain(ops.ema_update, teacher, student, 0.5)
        assert teacher[0].data_ptr() == student[0].data_ptr()
        with pytest.warns(UserWarning, match="memory of their own"):
            ops.ema_update(teacher, student, 0.5)
        student[0].copy_(tensor([3]))
        ops.ema_update(teacher, student, 0.5)
        assert exact(teacher) == [2, 1.5]


def test_what_may_be_shared(backend):
    tied, frozen, shadow, w, v = (parameter([value]) for value in (1, 2, 0, 4, 0))
    frozen.requires_grad = False
    with backend.running("EmaUpdate", "LarsUpdate"):
        ops.ema_update([tied, holding(frozen), shadow], [tied, frozen, w], 0.5)
        ops.lars_update([w], [w], [v], 0.25, adapt=False)  # The gradient of w * w / 2.
        assert exact([tied, frozen, shadow, w]) == [1, 2, 2, 3]


def test_compiled_call_refuses_shared_targets():
    a = parameter([1])
    b = holding(a)

    @ms.jit
    def update(x):
        ops.ema_update((a, b), (x, x), 0.5)
        return a * 1

    with BEST_CPU.selected(), pytest.raises(RuntimeError):
        update(tensor([3])).asnumpy()
    assert exact(a) == [1]
