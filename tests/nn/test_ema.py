import copy
import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn, ops

from mindspore_fused.nn import EMA
from tests.backends import BEST_CPU
from tests.numeric import assert_close, exact, tensor


class Weight(nn.Cell):
    def __init__(self, value=0.0, dtype=ms.float32):
        super().__init__()
        self.w = Parameter(tensor([value], dtype))

    def construct(self):
        return self.w * 1


class Step(nn.Cell):
    """Sets the weight and updates the average, as a train cell would."""

    def __init__(self, model, ema):
        super().__init__(auto_prefix=False)
        self.model, self.ema = model, ema

    def construct(self, value):
        ops.assign(self.model.w, value)
        self.ema.update()
        return value


def stepper(**settings):
    model = Weight()
    ema = EMA(model, **settings)
    return ema, Step(model, ema)


def shadow(ema, name="w"):
    return exact(ema.averaged_state()[name]).item()


def run(ema, step, weights):
    """The shadow after each weight."""
    return [(step(tensor([w])).asnumpy(), shadow(ema))[1] for w in weights]


def trajectory(
    weights,
    beta=0.9999,
    update_after_step=100,
    update_every=10,
    inv_gamma=1.0,
    power=2 / 3,
    min_value=0.0,
    warmup="power",
):
    average, copies, found = 0.0, update_after_step is not None, []
    for step, weight in enumerate(weights, 1):
        if step % update_every == 0 and copies:
            average, copies = weight, step <= update_after_step
        elif step % update_every == 0:
            t = step if update_after_step is None else max(step - update_after_step - 1, 0)
            decay = {
                "power": np.clip(1 - (1 + t / inv_gamma) ** -power, min_value, beta) * (t > 0),
                "exponential": beta * (1 - math.exp(-t / 2000)),
                "tensorflow": min(beta, (1 + t) / (10 + t)),
                None: beta,
            }[warmup]
            average += (1 - decay) * (weight - average)
        found.append(average)
    return found


WEIGHTS = np.random.default_rng(0).normal(size=200).astype(np.float32).astype(float)
VARIANTS = [
    {},
    {"beta": 0.9, "update_after_step": 7, "update_every": 3},
    {"update_after_step": 0, "update_every": 1, "inv_gamma": 3.0, "power": 0.75, "min_value": 0.6},
    {"update_after_step": None, "update_every": 2},
    {"beta": 0.99, "update_after_step": 5, "update_every": 1, "warmup": "exponential"},
    {"beta": 0.9, "update_after_step": None, "update_every": 1, "warmup": "tensorflow"},
    {"beta": 0.95, "update_after_step": None, "update_every": 1, "warmup": None},
]


@pytest.mark.without_queues
@pytest.mark.parametrize("settings", VARIANTS)
def test_200_steps(mode, settings):
    ema, step = stepper(**settings)
    with BEST_CPU.running("EmaUpdate"):
        got = run(ema, step, WEIGHTS)
    np.testing.assert_allclose(got, trajectory(WEIGHTS, **settings), atol=1e-5)
    assert len(step.compile_cache) == (mode == ms.GRAPH_MODE)


def test_defaults(route, mode):
    with route.running("EmaUpdate"):
        assert run(*stepper(), range(1, 132))[-1] == pytest.approx(113.288, abs=1e-3)


def test_matches_ema_pytorch():
    import ema_pytorch
    import torch

    # It acts on calls 1, n + 1, ... and we on n, 2n, ..., so the two agree for n = 1.
    settings = {"beta": 0.9, "update_after_step": 10, "update_every": 1, "min_value": 0.1}
    model = torch.nn.Linear(1, 1, bias=False)
    theirs, want = ema_pytorch.EMA(model, **settings), []
    for weight in WEIGHTS:
        model.weight.data.fill_(weight)
        theirs.update()
        want.append(theirs.ema_model.weight.item())
    np.testing.assert_allclose(run(*stepper(**settings), WEIGHTS), want, atol=1e-6)


def test_current_decay():
    ema, step = stepper(update_after_step=2, update_every=1)
    assert ema.get_current_decay() == 0
    run(ema, step, range(10))
    assert ema.get_current_decay() == pytest.approx(1 - 8 ** (-2 / 3))


CONSTANT = {"update_after_step": None, "update_every": 1, "warmup": None}


def test_compiled_code_follows_beta(route, mode):
    ema, step = stepper(beta=0.5, **CONSTANT)
    with route.running("EmaUpdate"):
        assert run(ema, step, [4]) == [2]
        ema.beta = 0.75
        assert run(ema, step, [6]) == [3]
    assert ema.beta == 0.75
    with pytest.raises(ValueError, match="beta"):
        ema.beta = 2


def test_beta_near_one(mode):
    ema, step = stepper(beta=0.999999, **CONSTANT)
    assert run(ema, step, [1]) == [pytest.approx(1e-6, rel=1e-6)]
    assert ema.beta == 0.999999


def test_amp_does_not_reach_it(route, mode):
    class Update(nn.Cell):
        def __init__(self, ema):
            super().__init__()
            self.ema = ema

        def construct(self, x):
            self.ema.update()
            return x

    model = Weight(1)
    ema = EMA(model, 0.9999, **CONSTANT)
    ops.assign(model.w, tensor([2.0001]))
    with route.running("EmaUpdate"):
        Update(ema).to_float(ms.float16)(tensor(0)).asnumpy()
        assert shadow(ema) == pytest.approx(1.00010001, abs=1e-7)


class Mixed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.tied = nn.Dense(2, 2, "zeros", "zeros"), nn.Dense(2, 2, has_bias=False)
        self.tied.weight = self.dense.weight
        self.norm = nn.BatchNorm1d(2, gamma_init="zeros", moving_var_init="zeros")
        self.half = Parameter(tensor([0], ms.bfloat16))
        self.frozen = Parameter(tensor([0]), requires_grad=False)
        self.count = Parameter(tensor([0], ms.int32), requires_grad=False)
        self.register_buffer("running", tensor([0]))

    def fill(self, value):
        for held in (*self.get_parameters(), self.running):
            held.copy_(tensor(np.full(held.shape, value), held.dtype))

    def values(self):
        named = {p.name: p for p in self.get_parameters()} | {"running": self.running}
        return {name: exact(held).max() for name, held in named.items()}


UNTRAINED = ["norm.moving_mean", "norm.moving_variance", "frozen", "running"]


@pytest.mark.parametrize(("buffers", "want"), [("average", 4), ("copy", 8), ("ignore", 9)])
def test_buffers_integers_and_ignored_names(route, mode, buffers, want):
    model = Mixed()
    names = list(model.values())
    ema = EMA(model, 0.5, ignore_names=["dense.bias"], buffers=buffers, **CONSTANT)
    model.fill(8)
    with route.running("EmaUpdate", "Copy"):
        ema().asnumpy()
        model.fill(9)
        wanted = dict.fromkeys(names, 4) | dict.fromkeys(UNTRAINED, want)
        wanted |= {"dense.bias": 9, "count": max(want, 8)}
        assert {name: exact(t).max() for name, t in ema.averaged_state().items()} == wanted
        with ema.averaged():
            assert model.values() == wanted
    assert model.values() == dict.fromkeys(names, 9)
    assert not ema.trainable_params()
    assert {p.dtype for p in ema.get_parameters()} == {ms.float32, ms.int32}


def test_follows_a_replaced_buffer():
    model = Mixed()
    ema = EMA(model, 0.5, **CONSTANT)
    model.register_buffer("running", tensor([6]))
    ema.update()
    assert shadow(ema, "running") == 3


def live_five_shadow_one(dtype=ms.float32):
    model = Weight(1, dtype)
    ema = EMA(model, 0.5, **CONSTANT)
    model.w.set_data(tensor([5], dtype))
    return model, ema


def test_swapping_never_loses_weights(mode):
    model, ema = live_five_shadow_one()
    ema.desynchronize()
    assert_close(model(), [5])
    ema.synchronize()
    ema.synchronize()
    assert_close(model(), [1])
    for refused in (ema.update, ema.copy_params_from_model_to_ema):
        with pytest.raises(RuntimeError, match="desynchronize"):
            refused()
    ema.desynchronize()
    assert_close(model(), [5])
    assert shadow(ema) == 1


def test_averaged_nests_and_survives_an_exception():
    model, ema = live_five_shadow_one()

    def fail():
        with ema.averaged():
            with ema.averaged():
                pass
            raise KeyError(exact(model.w).item())

    with pytest.raises(KeyError, match="1"):
        fail()
    assert_close(model.w, [5])


def test_swapping_keeps_the_shadow_of_a_half_model_exact():
    model, ema = live_five_shadow_one(ms.float16)
    ema.load_averaged_state({"w": tensor([1.0001])})
    with ema.averaged():
        assert_close(model.w, [1])
    assert shadow(ema) == np.float32(1.0001)


def test_compiled_update_while_swapped_does_nothing():
    _, ema = live_five_shadow_one()
    update = ms.jit(ema.construct)
    with ema.averaged():
        assert update() == 0
    assert update() == 1
    assert shadow(ema) == 3


class Holder(nn.Cell):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def test_keys_are_the_same_wherever_it_sits():
    model = Weight()
    ema = EMA(model, prefix="teacher")
    keys = {"teacher.w", "teacher_step", "teacher_rate", "teacher_phase"}
    for cell in (ema, Holder(Holder(ema)), Holder(copy.deepcopy(ema))):
        assert set(cell.parameters_dict()) == keys
    assert model.w.name == "w"


@pytest.mark.parametrize("in_train_cell", [False, True])
@pytest.mark.parametrize("saved_at", [1, 5])
def test_resumes_exactly(mode, tmp_path, in_train_cell, saved_at):
    settings, path = {"update_after_step": 2, "update_every": 2}, str(tmp_path / "ema.ckpt")
    ema, step = stepper(**settings)
    run(ema, step, WEIGHTS[:saved_at])
    ms.save_checkpoint(step if in_train_cell else ema, path)
    resumed, resumed_step = stepper(**settings)
    run(resumed, resumed_step, [7] * 9)  # Compiled before the load, and in another phase.
    missing, _ = ms.load_param_into_net(resumed, ms.load_checkpoint(path))
    assert not missing
    assert resumed.parameters_dict()["ema_step"] == saved_at
    assert run(resumed, resumed_step, WEIGHTS[:20]) == run(ema, step, WEIGHTS[:20])


@pytest.mark.parametrize("state", [{"w": 3}, {"ema.w": 3}, {"w": 100, "ema.w": 3}])
def test_loaded_shadows_are_past_the_warm_up(mode, state):
    ema, step = stepper(beta=0.75, update_every=1)
    ema.load_averaged_state({name: tensor([value]) for name, value in state.items()})
    assert run(ema, step, [7]) == [4]


@pytest.mark.parametrize("at", [50, 105, 110, 150])
def test_loaded_shadows_with_a_step(at):
    want, (ema, step) = trajectory(WEIGHTS), stepper()
    ema.load_averaged_state({"w": tensor([want[at - 1]])}, step=at)
    np.testing.assert_allclose(run(ema, step, WEIGHTS[at:]), want[at:], atol=1e-6)


def test_load_names_every_fault_before_it_writes():
    ema = EMA(Mixed())
    state = {name: tensor(np.ones(t.shape)) for name, t in ema.averaged_state().items()}
    del state["frozen"]
    state["running"] = tensor([1, 1])
    with pytest.raises(ValueError, match=r"frozen is missing; running has shape \(2,\)"):
        ema.load_averaged_state(state)
    assert not any(exact(t).any() for t in ema.averaged_state().values())


def test_averaged_state_loads_into_a_plain_model(tmp_path):
    model, ema = live_five_shadow_one(ms.float16)
    ms.save_checkpoint(ema.averaged_state(), path := str(tmp_path / "average.ckpt"))
    assert ms.load_param_into_net(model, ms.load_checkpoint(path)) == ([], [])
    assert_close(model.w, [1])


@pytest.mark.parametrize(
    "bad",
    [
        {"beta": 1.5},
        {"update_every": 0},
        {"update_after_step": -1},
        {"inv_gamma": 0},
        {"min_value": 2},
        {"warmup": "linear"},
        {"buffers": "skip"},
        {"ignore_names": ["typo"]},
        {"prefix": ""},
    ],
    ids=str,
)
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        EMA(Weight(), **bad)
