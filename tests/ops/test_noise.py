"""The kernels' noise is held to NumPy's, and that to published vectors and to statistics."""

import math

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from mindspore_fused._catalog.noise import box_muller, normals, philox
from mindspore_fused._runtime import staged
from mindspore_fused.ops import _noise_fallback
from mindspore_fused.ops._noise import add_noise
from tests.backends import ASCEND, BEST_CPU, CPUS, CUDA, FALLBACK
from tests.numeric import assert_all_close, assert_close, exact, parameter, tensor
from tests.ops.test_modes import fresh
from tests.processes import python
from tests.raw import launch

KERNEL = "AddNoise"
KEY, COUNTER = (-1234567, 89), (7, 3)

# The counter, the key and the result of each "philox4x32 10" line in Random123's kat_vectors.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


@pytest.fixture(params=[*CPUS, CUDA], ids=lambda target: target.name)
def drawing(request):
    """Each backend that has the kernel."""
    return request.param


def words(text):
    return [int(word, 16) for word in text.split()]


def pair(values):
    return tensor(values, ms.int32)


def drawn(backend, *sizes, key=KEY, counter=COUNTER):
    sums = [parameter(np.zeros(size)) for size in sizes]
    with backend.running(KERNEL):
        add_noise(sums, pair(key), pair(counter), 1.0, 1.0)
        return exact(sums)


@pytest.mark.parametrize(("counter", "key", "want"), KNOWN_ANSWERS)
def test_the_oracle_gives_the_known_answers(counter, key, want):
    assert np.concatenate(philox(words(counter), words(key))).tolist() == words(want)


def test_the_first_quad_is_a_known_answer(drawing):
    """The other two have counters that no tensor is long enough to reach."""
    a, b, c, d = words(KNOWN_ANSWERS[0][2])
    (got,) = drawn(drawing, 4, key=(0, 0), counter=(0, 0))
    np.testing.assert_allclose(got, [*box_muller(a, b), *box_muller(c, d)], atol=1e-6)


@pytest.mark.parametrize("wrap", [float, tensor])
def test_values(drawing, wrap):
    rng = np.random.default_rng(0)
    shapes = [(70001,), (), (0,), (3, 21), *[(i % 70,) for i in range(300)]]
    sums = [parameter(rng.normal(size=shape)) for shape in shapes]
    noise = [normals(KEY, COUNTER, i, 0, s.size).reshape(s.shape) for i, s in enumerate(sums)]
    want = [(s + 3 * z) / 8 for s, z in zip(exact(sums), noise)]
    with drawing.running(KERNEL):
        add_noise(sums, pair(KEY), pair(COUNTER), wrap(3), wrap(0.125))
        assert_all_close(sums, want, [0.25] * len(sums))


def test_the_longest_and_shortest_radii(drawing):
    """Each is exact for its own size, though `u` is within 1e-5 of 0 or of 1."""
    size = 2**21
    got, want = drawn(drawing, size)[0], normals(KEY, COUNTER, 0, 0, size)
    radii = np.hypot(want[::2], want[1::2])
    assert radii.min() < 0.004
    assert radii.max() > 5
    assert (np.abs(got - want) <= 1e-6 * radii.repeat(2)).all()


def test_an_unaligned_tensor(drawing):
    memory, library = np.zeros(104, np.float32), drawing.backend.entry_points
    with drawing.running(KERNEL):
        key, counter = np.array([KEY, COUNTER], np.int32)
        assert launch(library, KERNEL, memory[1:-1], key, counter, 1.0, 1.0, None) == 0
    np.testing.assert_allclose(memory, [0, *normals(KEY, COUNTER, 0, 0, 102), 0], atol=4e-6)


def test_positions_past_34_bits(tmp_path):
    """They reach the counter's second word. Only an emulator can skip the way there."""
    total = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=2**34 + 100)
    (tmp_path / "sparse").unlink()
    key, counter = np.array([KEY, COUNTER], np.int32)
    with CUDA.ends_only():
        assert launch(CUDA.backend.entry_points, KERNEL, total, key, counter, 1.0, 1.0, None) == 0
    first, last = (normals(KEY, COUNTER, 0, start, start + 100) for start in (0, 2**34))
    np.testing.assert_allclose(total[-100:], last, atol=4e-6)
    assert np.abs(first - last).max() > 1


def test_compiled_code_follows_the_counter(compiled):
    total, counter, key = parameter(np.zeros(9)), parameter(COUNTER, ms.int32), pair(KEY)

    def two_steps(one_step):
        add_noise((total,), key, counter, 1.0, 1.0)
        ms.ops.assign_add(counter, one_step)
        add_noise((total,), key, counter, 2.0, 0.5)
        return total * 1

    first, second = (normals(KEY, (step, 3), 0, 0, 9) for step in (7, 8))
    with BEST_CPU.running(KERNEL):
        assert_close(compiled(two_steps)(pair([1, 0])), first / 2 + second)


# The kernels' draws are seeded, but not the fallback's. At six standard errors, a sound generator
# fails one of these tests about once in a million runs.
SIGMAS = 6


def test_distribution(route):
    (z,) = drawn(route, 2**21)
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((z**power).mean() - mean) < SIGMAS * math.sqrt(variance / z.size)
    for edge in np.arange(-4, 4.5, 0.5):
        share = math.erfc(-edge / math.sqrt(2)) / 2
        assert abs((z < edge).mean() - share) < SIGMAS * math.sqrt(share * (1 - share) / z.size)


def assert_independent(*draws):
    """The squares would show a shared radius, which leaves the values uncorrelated."""
    for values in (np.array(draws), np.square(draws)):
        correlations = np.corrcoef(values) - np.eye(len(draws))
        assert np.abs(correlations).max() < SIGMAS / math.sqrt(values.shape[1])


def test_independent_within_a_tensor(route):
    (z,) = drawn(route, 400_000)
    assert_independent(*z.reshape(-1, 4).T)
    assert_independent(*[z[lag:][:100_000] for lag in (0, 4, 64, 8192, 32768)])


def test_independent_across_tensors_steps_streams_and_keys(route):
    changes = [{"counter": counter} for counter in [(8, 3), (7, 4), (3, 7)]]
    changes += [{"key": key} for key in [(KEY[0] + 1, KEY[1]), (KEY[0], KEY[1] + 1)]]
    draws = [z for change in [{}, *changes] for z in drawn(route, 100_000, 100_000, **change)]
    assert_independent(*draws)


def test_two_zero_gradients():
    a, b = drawn(BEST_CPU, 100_000, 100_000)
    assert [a.std(), b.std(), np.corrcoef(a, b)[0, 1]] == pytest.approx([1, 1, 0], abs=0.01)


@pytest.mark.parametrize("is_on_cpu", [True, False], ids=["CPU's generator", "others'"])
def test_the_fallback_draws_anew_for_each_tensor_and_call(compiled, monkeypatch, is_on_cpu):
    """With a draw for each tensor, a graph would give some of them the same one."""
    monkeypatch.setattr(_noise_fallback, "_has_short_period", staged(lambda: is_on_cpu))
    sums, key = tuple(parameter(np.zeros(10_000)) for _ in range(4)), pair(KEY)

    def noised(zeros):
        draws = ()
        for _ in range(3):
            for total in sums:
                ms.ops.assign(total, zeros)
            add_noise(sums, key, key, 4.0, 0.25)
            for total in sums:
                draws += (total * 1,)
        return draws

    with FALLBACK.running(KERNEL):
        run = compiled(noised)
        draws = [z for _ in range(2) for z in exact(run(tensor(np.zeros(10_000))))]
    assert_independent(*draws)
    assert np.var(draws) == pytest.approx(1, abs=SIGMAS * math.sqrt(2 / np.size(draws)))


def test_the_fallback_does_not_repeat_in_a_process_with_the_same_seeds():
    code = """
        from mindspore_fused.ops._noise import add_noise
        key = ms.Tensor([1, 2], ms.int32)
        for mode in (ms.PYNATIVE_MODE, ms.GRAPH_MODE):
            ms.set_seed(1), ms.manual_seed(1), ms.set_context(mode=mode)
            total = ms.Parameter(np.zeros(8, "f"), "total")
            class Step(ms.nn.Cell):
                def construct(self):
                    add_noise((total,), key, key, 1.0, 1.0)
                    return total * 1
            print(*Step()().asnumpy())
    """
    runs = [python(code, MINDSPORE_FUSED_BACKEND="fallback").stdout.split() for _ in range(2)]
    assert len({*runs[0], *runs[1]}) > 24  # Of 32. A repeated draw would take eight away.


@pytest.mark.slow
def test_the_fallback_repeats_no_run_in_4e8_values():
    """StandardNormal does on CPU. A rare value marks a place, and the next two tell it apart."""
    marks = []
    for i in range(50):
        total = parameter(np.zeros(8_000_000 + i))
        with FALLBACK.running(KERNEL):
            add_noise([total], pair(KEY), pair(COUNTER), 1.0, 1.0)
        z = total.asnumpy()
        marks += [z[at : at + 3].tobytes() for at in np.flatnonzero(z[:-2] > 4)]
    assert len(set(marks)) == len(marks) > 10_000


def test_ascend_takes_the_fallback():
    total = parameter(np.zeros(8))
    with ASCEND.selected(), msf.use_backend("auto"):
        assert msf.explain(add_noise, [total], pair(KEY), pair(KEY), 1, 1).backend == "fallback"
        add_noise([total], pair(KEY), pair(KEY), 1.0, 1.0)
    assert exact(total).all()


def test_without_noise_it_only_scales(route):
    sums = [parameter([1, -2]), parameter(6), parameter([])]
    with route.running(KERNEL):
        add_noise(sums, pair(KEY), pair(COUNTER), 0, 0.5)
        np.testing.assert_equal(exact(sums), [[0.5, -1], 3, []])


BAD_ARGUMENTS = [
    (ValueError, "sums must hold", lambda sums: {"sums": []}),
    (TypeError, r"sums\[1\].*Parameter", lambda sums: {"sums": [*sums, tensor([1])]}),
    (TypeError, r"sums\[1\].*Float32", lambda sums: {"sums": [*sums, parameter(1, ms.float16)]}),
    (ValueError, r"sums\[1\].*twice", lambda sums: {"sums": sums * 2}),
    (TypeError, "key", lambda sums: {"key": 5}),
    (ValueError, "key", lambda sums: {"key": pair([1, 2, 3])}),
    (TypeError, "counter", lambda sums: {"counter": tensor(COUNTER, ms.int64)}),
    (ValueError, "deviation", lambda sums: {"deviation": -1.0}),
    (ValueError, "deviation", lambda sums: {"deviation": tensor(np.inf)}),
    (ValueError, "scale", lambda sums: {"scale": math.nan}),
]


@pytest.mark.parametrize(("error", "named", "change"), BAD_ARGUMENTS)
def test_bad_calls_write_nothing(route, error, named, change):
    sums = [parameter([1, 2])]
    good = {"sums": sums, "key": pair(KEY), "counter": pair(COUNTER), "deviation": 1, "scale": 1}
    with route.selected(), pytest.raises(error, match=f"(?i){named}"):
        add_noise(**good | change(sums))
    np.testing.assert_equal(exact(sums), [[1, 2]])


@pytest.mark.parametrize(("name", "settings"), [("deviation", (-1.0, 1.0)), ("scale", (1.0, -1.0))])
def test_a_setting_out_of_range_in_a_graph(name, settings):
    """The CPU kernel refuses it. Where no host can look, it gives NaN."""
    library, memory, key = BEST_CPU.backend.entry_points, np.ones(2, "f"), np.array(KEY, np.int32)
    assert launch(library, KERNEL, memory, key, key, *settings, None) == 1
    assert library.last_error().startswith(name)
    assert memory.tolist() == [1, 1]

    def noised(total, key, deviation, scale):
        add_noise((total,), key, key, deviation, scale)
        return total * 1

    for target in (FALLBACK, CUDA):
        with target.running(KERNEL):
            got = ms.jit(fresh(noised))(parameter([1, 1]), pair(KEY), *map(tensor, settings))
            assert np.isnan(exact(got)).all()
