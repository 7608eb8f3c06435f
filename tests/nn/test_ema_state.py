"""The average survives whatever is done to the model, to its memory and to checkpoints."""

import copy
import pickle
import signal
import warnings
from contextlib import ExitStack
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn

import mindspore_fused as msf
from mindspore_fused._runtime import dispatch_lists
from mindspore_fused.nn import EMA, LARS
from mindspore_fused.ops import _copy, _ema, _lars
from tests.nn.test_ema import CONSTANT, Holder, Step, Weight, run, shadow, stepper
from tests.numeric import assert_close, exact, parameter, tensor


def updater(ema):
    class Update(nn.Cell):
        def __init__(self):
            super().__init__()
            self.ema = ema

        def construct(self):
            return self.ema()

    return Update()


@pytest.mark.parametrize("part", ["parameter", "cell"])
def test_follows_a_replacement(mode, part):
    model = Holder(Weight(0))
    ema = EMA(model, 0.5, **CONSTANT)
    if part == "cell":
        model.inner = Weight(8)
    else:
        model.inner.w = parameter([8])
    updater(ema)().asnumpy()
    with ema.averaged():
        assert_close(model.inner.w, [4])
    assert_close(model.inner.w, [8])


def test_follows_a_cell_that_is_wrapped():
    model = Holder(Weight(0))
    ema, w = EMA(model, 0.5, **CONSTANT), model.inner.w
    model.inner = Holder(model.inner)
    w.set_data(tensor([8]))
    ema.update()
    assert {name: exact(t) for name, t in ema.averaged_state().items()} == {"inner.w": 4}


def test_new_weights_are_named_and_stay_live():
    model = Weight()
    ema = EMA(model, 0.5, **CONSTANT)
    model.head = Weight(7)
    with pytest.warns(UserWarning, match=r"not averaged: head\.w"):
        ema.update()
    assert shadow(ema, "head.w") == 7


def test_an_unfrozen_weight_is_averaged():
    model = Weight(0)
    model.w.requires_grad = False
    ema = EMA(model, 0.5, buffers="copy", **CONSTANT)
    step = Step(model, ema)
    assert run(ema, step, [2]) == [2]
    model.w.requires_grad = True
    assert run(ema, step, [4]) == [3]


def test_two_that_are_loaded_from_one_dict_stay_apart(route):
    stored = {"ema.w": parameter([1])}
    (first, step), (second, _) = stepper(beta=0.5, **CONSTANT), stepper()
    for ema in (first, second):
        ms.load_param_into_net(ema, stored)
    with route.running("EmaUpdate"):
        assert run(first, step, [3]) == [2]
    assert shadow(second) == exact(stored["ema.w"]) == 1


def test_a_jitted_update_follows_loading():
    ema = EMA(Weight(3), 0.5, **CONSTANT)
    update = ms.jit(ema.construct)
    update().asnumpy()
    ms.load_param_into_net(ema, {"ema.w": parameter([1]), "ema_step": parameter(7, ms.int32)})
    assert (update(), shadow(ema)) == (8, 2)


def test_a_weight_that_was_set_to_its_shadow(mode):
    model = Weight()
    ema = EMA(model, 0.5, **CONSTANT)
    model.w.set_data(ema.ema_params[0])
    with pytest.raises(ValueError, match="w shares memory with its average"):
        updater(ema)()


def test_swapping_past_views_and_second_names(route):
    model = nn.Cell()
    model.a, model.b, model.table = parameter([0, 0]), parameter([0, 0]), parameter(np.ones((2, 3)))
    model.b.set_data(model.a)
    model.table.set_data(tensor(np.ones((3, 2))).T)
    model.register_buffer("running", tensor([[0, 0], [0, 0]]))
    ema = EMA(model, 0.5, **CONSTANT)
    model.a.copy_(tensor([4, 4]))
    model.register_buffer("running", tensor([[2, 4], [6, 8]]).T)
    with route.running("EmaUpdate", "Copy"):
        ema.update()
        with ema.averaged():
            assert np.ravel(exact([model.a, model.b])).tolist() == [2] * 4
            assert_close(model.running, [[1, 3], [2, 4]])
        model.table.set_data(tensor(np.zeros((3, 2))).T)
        with pytest.raises(ValueError, match=f"{model.table.name} must be written.*is a view"):
            ema.synchronize()
        assert_close(model.a, [4, 4])
        assert_close(model.running, [[2, 6], [4, 8]])
        ema.update()


def test_two_with_one_prefix_warn(tmp_path):
    holder = Holder(Weight())
    holder.fast, holder.slow = EMA(holder.inner), EMA(holder.inner, prefix="slow")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ms.save_checkpoint(holder, str(tmp_path / "a.ckpt"))
    holder.slow = EMA(holder.inner)
    with pytest.warns(UserWarning, match="prefix 'ema'"):
        ms.save_checkpoint(holder, str(tmp_path / "a.ckpt"))


def saved_while_swapped(path):
    ema, step = stepper(beta=0.5, **CONSTANT)
    run(ema, step, [4])
    with ema.averaged():
        ms.save_checkpoint(step, str(path))
    return ms.load_checkpoint(str(path))


def test_a_file_with_the_average_for_weights_is_no_resume(mode, tmp_path):
    ema, step = stepper(**CONSTANT)
    with pytest.warns(UserWarning, match=r"saved inside averaged\(\)"):
        ms.load_param_into_net(step, saved_while_swapped(tmp_path / "a.ckpt"))
    assert_close(step.model(), [2])
    with pytest.raises(RuntimeError, match="not the live ones"):
        step(tensor([6]))
    ema.copy_params_from_model_to_ema()
    assert run(ema, step, [shadow(ema) + 2]) == [exact(step.model.w) - 1]


def test_the_ema_in_that_file_is_sound(tmp_path):
    ema, step = stepper(**CONSTANT)
    with pytest.warns(UserWarning, match="saved inside"):
        ms.load_param_into_net(ema, saved_while_swapped(tmp_path / "a.ckpt"))
    assert run(ema, step, [6]) == [4]


@pytest.mark.parametrize("start", [2**31 - 5, 2**31 + 3, 2**40])
def test_the_step_saturates(mode, start):
    ema, step = stepper(beta=0.5, update_after_step=0, update_every=3)
    ema.load_averaged_state({"w": tensor([0])}, step=start)
    actions = np.cumsum([(start + i) % 3 == 0 for i in range(1, 13)])
    assert run(ema, step, [1] * 12) == list(1 - 0.5**actions)
    assert 2**31 - 3 <= ema.step.item() < 2**31


def test_a_stored_step_that_wrapped():
    ema, step = stepper(beta=0.5, update_after_step=None, update_every=1)
    ms.load_param_into_net(ema, {"ema_step": parameter(-(2**31) + 7, ms.int32)})
    assert run(ema, step, [2]) == [1]


def test_float64_stays_float64(mode, tmp_path):
    model, tiny = Weight(1 + 2.0**-40, ms.float64), 2.0**-41
    with msf.use_backend("auto"):
        ema = EMA(model, 0.5, **CONSTANT)
        Step(model, ema)(tensor([1], ms.float64)).asnumpy()
        ms.save_checkpoint(ema, path := str(tmp_path / "a.ckpt"))
        resumed = EMA(model)
        ms.load_checkpoint(path, resumed)
        with resumed.averaged():
            assert exact(model.w) == 1 + tiny
    assert shadow(resumed) == 1 + tiny


def test_complex_is_refused_at_construction():
    model = Weight()
    model.table = Parameter(ms.Tensor(np.ones(1, np.complex64)), "table")
    with pytest.raises(TypeError, match=r"table is Complex64.*ignore_names"):
        EMA(model)
    with pytest.raises(TypeError, match="table must be a float"):
        LARS(nn.SGD(model.trainable_params()))
    EMA(model, ignore_names=["table"], **CONSTANT).update()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_their_own_way(duplicate):
    model = Weight(1)
    ema = EMA(model, 0.5, **CONSTANT)
    other_ema = duplicate(ema)
    other_ema.online_model.w = parameter([3])
    other_ema.update()
    assert (exact(other_ema.online_model.w), shadow(other_ema)) == (3, 2)
    assert (exact(model.w), shadow(ema)) == (1, 1)


def test_members_of_the_copied_cell():
    model = nn.SequentialCell(nn.BatchNorm1d(1), nn.Dense(1, 1))
    ema = EMA(model, 0.5, 7, 3, ignore_names=["1.bias"])
    assert (ema.online_model, ema.update_after_step, ema.update_every) == (model, 7, 3)
    assert "0.gamma" not in ema.parameters_dict()
    names = [p.name for p in model.get_parameters()]
    assert [p.name for p in ema.ema_params] == [f"ema.{name}" for name in names[:-1]] + ["1.bias"]

    stored = {
        f"ema..{name}": tensor(np.full(p.shape, 5)) for name, p in model.parameters_dict().items()
    }
    ema.load_averaged_state({**model.parameters_dict(), **stored}, step=parameter(40, ms.int32))
    assert shadow(ema, "0.gamma") == 5

    @ms.jit
    def next_step():
        return ema.step + 1

    assert next_step() == 41
    with pytest.warns(UserWarning, match="update_every has no effect"):
        ema.update_every = 4


def test_a_subclass_keeps_its_own_members():
    class Counting(EMA):
        def update(self):
            self.step += 10
            super().update()

    ema = Counting(Weight())
    ema.step, ema.ema_params, ema.online_model = 0, [], None
    ema.update()
    assert (ema.step, ema.parameters_dict()["ema_step"]) == (10, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_two_swaps_end_in_any_order(order):
    model = Weight(1)
    first = EMA(model)
    model.w.copy_(tensor([2]))
    second = EMA(model, prefix="second")
    model.w.copy_(tensor([3]))
    first.synchronize()
    second.synchronize()
    seen = [(ema.desynchronize(), exact(model.w))[1] for ema in (first, second)[::order]]
    assert seen == [2 if order == 1 else 1, 3]


@pytest.mark.parametrize("action", ["lars", "update", "synchronize", "desynchronize"])
def test_ctrl_c_waits_for_a_whole_update(route, action):
    model = Weight(1)
    ema = EMA(model, 0.5, **CONSTANT)
    lars = LARS(nn.Momentum([model.w], 1.0, 0.0), lars_filter=lambda _: False)
    model.w.copy_(tensor([3]))
    if action == "desynchronize":
        ema.synchronize()

    def interrupting(*args):
        signal.raise_signal(signal.SIGINT)
        return dispatch_lists(*args)

    with route.selected(), ExitStack() as patches:
        # MindSpore installs a handler at its first op, and that would end the process.
        (tensor(0) + 1).asnumpy()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for module in (_copy, _ema, _lars):
            patches.enter_context(mock.patch.object(module, "dispatch_lists", interrupting))
        with pytest.raises(KeyboardInterrupt):
            lars((tensor([-1]),)) if action == "lars" else getattr(ema, action)()
    want = {"lars": [4, 1, 1, 0], "update": [3, 0, 2, 1]}.get(action, [3, 0, 1, 0])
    assert exact([model.w, lars.global_step, *ema.ema_params, ema.step]) == want
    ema.update()
