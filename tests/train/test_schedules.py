from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn
from mindspore.experimental import optim

from mindspore_fused.nn import LARS
from mindspore_fused.train import CosineScheduler, PlainCosineScheduler
from tests.nn.test_ema import CONSTANT, run, stepper
from tests.numeric import assert_close, exact, parameter, tensor


def groups(*dicts):
    return SimpleNamespace(param_groups=list(dicts))


def test_curve():
    scheduler = CosineScheduler(groups({"lr": 9}), 3, 9, "lr", False, 0.0, 4.0, 2.0, flat_iters=2)
    half = np.sqrt(0.5)
    want = [0, 2, 4, 4, 4, 4, 3 + half, 3, 3 - half, 2, 2]
    assert [scheduler[i][0] for i in range(11)] == pytest.approx(want)
    assert scheduler.get() == [9]
    assert [(scheduler.step(), scheduler.get())[1][0] for _ in want] == pytest.approx(want)


@pytest.mark.parametrize(("overwrite", "final"), [(False, 7), (True, 1)])
def test_groups_win(overwrite, final):
    optimizer = groups({"lr": 0}, {"lr": 0, "lr_init": 5, "lr_base": 6, "lr_final": 7})
    scheduler = CosineScheduler(optimizer, 2, 4, "lr", overwrite, None, 3, 1)
    assert [scheduler[i] for i in (0, 1, 4)] == [[3, 5], [3, 6], [1, final]]


def test_resumes_and_sets_the_first_of_a_tuple():
    optimizer = groups({"betas": (0.9, 0.999)})
    CosineScheduler(optimizer, 0, 4, "betas", final_value=0.5, step_init=1).step()
    assert optimizer.param_groups == [{"betas": pytest.approx((0.7, 0.999))}]


def test_drives_an_experimental_optimizer():
    w = parameter([0])
    optimizer = optim.SGD([w], lr=1.0)
    scheduler = CosineScheduler(optimizer, 2, 4, "lr", init_value=0.25)
    for want in (-0.25, -1.25):
        scheduler.step()
        optimizer((tensor([1]),))
        assert_close(w, [want])


@pytest.mark.parametrize(
    ("key", "second_step"), [("lr", -0.25), ("momentum", -1.25), ("weight_decay", -1)]
)
def test_drives_lars(route, mode, key, second_step):
    w = Parameter(tensor([0]), "w")
    momentum = nn.Momentum([w], 1.0, 0.0, loss_scale=2.0)
    lars = LARS(
        momentum, 0.0, 1.0, lars_filter=lambda _: key == "weight_decay", skip_zero_norm=True
    )
    scheduler = CosineScheduler(lars, 0, 1, key, final_value=0.25)
    with route.running("LarsUpdate"):
        for _ in range(2):
            scheduler.step()
            lars((tensor([2]),))
        # With decay, the step is (1 - 0.25) / (1 + 0.25).
        assert_close(w, [-1 + (-0.6 if key == "weight_decay" else second_step)])
    assert scheduler.get() == [0.25]
    assert len(lars.compile_cache) == (mode == ms.GRAPH_MODE)


def test_drives_groups_of_lars():
    a, b, c = (parameter([1]) for _ in range(3))
    given = [{"params": [a], "lr": 2.0}, {"params": [b]}, {"params": [c]}]
    lars = LARS(nn.Momentum(given, 1.0, 0.0), lars_filter=lambda _: False)
    lars.param_groups[0]["lr_final"] = 0.5
    with pytest.raises(ValueError, match="shares lr"):
        lars.param_groups[1]["lr_final"] = 0.5
    CosineScheduler(lars, 0, 1, "lr", final_value=0.25, step_init=0).step()
    lars((tensor([1]),) * 3)
    assert np.ravel(exact([a, b, c])).tolist() == [0.5, 0.75, 0.75]


def test_drives_beta(mode):
    ema, step = stepper(**CONSTANT)
    scheduler = PlainCosineScheduler(ema, "beta", 0, 2, base_value=0.5, final_value=1.0)
    assert [(scheduler.step(), *run(ema, step, [8]))[1] for _ in range(3)] == [4, 5, 5]


def test_bad_settings():
    scheduled = LARS(nn.Momentum([parameter([1])], [0.1, 0.2], 0.9))
    for error, named, make in [
        (ValueError, "follows a schedule", lambda: CosineScheduler(scheduled, 0, 1, "lr")),
        (
            TypeError,
            "Wrap it: .*FusedOptimizer",
            lambda: CosineScheduler(scheduled.opt, 0, 1, "lr"),
        ),
        (ValueError, "total_iters", lambda: CosineScheduler(groups({"lr": 1}), 5, 4, "lr")),
        (ValueError, "'typo'", lambda: PlainCosineScheduler(scheduled, "typo", 0, 1)),
    ]:
        with pytest.raises(error, match=named):
            make()


def lars_schedule(**given):
    lars = LARS(nn.Momentum([Parameter(tensor([1]), "w")], 0.3, 0.9))
    return lars, lambda: CosineScheduler(lars, 2, 10, "lr", False, 0.0, final_value=0.0, **given)


def adam_schedule(**given):
    adam = optim.Adam([Parameter(tensor([1]), "w")], 0.3)
    return adam, lambda: CosineScheduler(adam, 2, 10, "lr", False, 0.0, final_value=0.0, **given)


def beta_schedule(**given):
    ema, _ = stepper(beta=0.99)
    return ema, lambda: PlainCosineScheduler(ema, "beta", 0, 10, final_value=1.0, **given)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_built_first", [False, True])
@pytest.mark.parametrize("make", [lars_schedule, adam_schedule, beta_schedule])
def test_resumes_from_a_checkpoint(tmp_path, make, is_built_first):
    owner, build = make()
    unbroken = build()
    for _ in range(6):
        unbroken.step()
    ms.save_checkpoint(owner, path := str(tmp_path / "a.ckpt"))
    owner, build = make(step_init=5)
    early = build()
    ms.load_checkpoint(path, owner)
    assert (early if is_built_first else build())[6] == pytest.approx(unbroken[6], rel=1e-7)


def test_resuming_from_an_unknown_value_warns():
    lars, build = lars_schedule(step_init=5)
    lars.param_groups[0]["lr"] = 0.125
    with pytest.warns(UserWarning, match="pass base_value"):
        assert build()[2] == [0.125]
