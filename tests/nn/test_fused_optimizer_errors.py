"""What FusedOptimizer does not cover is refused by name, before anything is written."""

import itertools
import warnings

import mindspore as ms
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused.nn import LARS, FusedOptimizer
from tests.nn import optimizers as opt
from tests.numeric import parameter, tensor


class Mine(nn.Momentum):
    pass


def centralised(weights):
    return nn.Momentum([{"params": weights, "grad_centralization": True}], 0.1, 0.9)


UNCOVERED = [
    (TypeError, "cover mindspore.nn.optim.*RMSProp", nn.RMSProp),
    (TypeError, "cover mindspore.mint.optim.sgd.SGD", lambda w: mint.optim.SGD(w, 0.1)),
    (TypeError, "Mine.*no subclass", lambda w: Mine(w, 0.1, 0.9)),
    (TypeError, "cover .*FusedOptimizer", lambda w: FusedOptimizer(nn.SGD(w))),
    (TypeError, r"instance: Adam\(", lambda w: nn.Adam),
    (TypeError, "cover builtins.list", lambda w: w),
    (TypeError, "LARS over Momentum or SGD, not Adam", lambda w: LARS(nn.Adam(w))),
    (ValueError, "AdamW's amsgrad", lambda w: mint.optim.AdamW(w, amsgrad=True)),
    (ValueError, "Adam's maximize", lambda w: mint.optim.Adam([{"params": w, "maximize": True}])),
    (ValueError, "use_amsgrad", lambda w: nn.Adam(w, use_amsgrad=True)),
    (ValueError, "use_nesterov", lambda w: nn.Adam(w, use_nesterov=True)),
    (ValueError, "use_lazy", lambda w: nn.Adam(w, use_lazy=True)),
    (ValueError, "use_offload", lambda w: nn.Adam(w, use_offload=True)),
    (ValueError, "grad_centralization", centralised),
    (ValueError, "grad_centralization", lambda w: LARS(centralised(w))),
]


@pytest.mark.parametrize(("error", "named", "build"), UNCOVERED)
def test_uncovered_classes_and_options(error, named, build):
    optimizer = build([parameter([1.0])])
    with pytest.raises(error, match=named):
        FusedOptimizer(optimizer)


def test_lars_does_not_wrap_it():
    with pytest.raises(TypeError, match=r"FusedOptimizer\(LARS"):
        LARS(FusedOptimizer(nn.SGD([parameter([1.0])])))


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16, ms.float64])
def test_weights_must_be_float32(dtype):
    weight = parameter([1.0], dtype)
    with pytest.raises(TypeError, match=f"float32 weights, and {weight.name} is {dtype}"):
        FusedOptimizer(nn.Momentum([parameter([1.0]), weight], 0.1, 0.9))


@pytest.mark.parametrize(
    ("error", "named", "options"),
    [
        (ValueError, "clip_norm", {"clip_norm": 0.0}),
        (ValueError, "clip_norm", {"clip_norm": float("nan")}),
        (TypeError, "clip_norm", {"clip_norm": True}),
        (TypeError, "skip_nonfinite", {"skip_nonfinite": 1}),
        (TypeError, "ema must be", {"ema": 0.999}),
        (ValueError, "ema averages none", {"ema": lambda: msf.nn.EMA(opt.model())}),
    ],
)
def test_arguments(error, named, options):
    given = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises(error, match=named):
        FusedOptimizer(nn.SGD([parameter([1.0])]), **given)


@pytest.mark.parametrize(
    ("error", "named", "change"),
    [
        (ValueError, "gradients has 2 tensors", lambda g: g[:2]),
        (ValueError, r"gradients\[2\] has shape", lambda g: (*g[:2], g[1])),
        (TypeError, r"gradients\[2\] must be a float", lambda g: (*g[:2], g[2].int())),
        (TypeError, "float64", lambda g: (*g[:2], g[2].double())),
        (TypeError, "tuple or list", lambda g: g[0]),
    ],
)
def test_bad_gradients_write_nothing(route, error, named, change):
    with route.selected():
        fused = opt.in_full("SGD", opt.model(), ignore_names=["bias"])
        before = opt.bits(fused)
        with pytest.raises(error, match=named):
            fused(change(opt.scaled("SGD", opt.gradients(1)[0])))
    assert opt.bits(fused) == before


def test_a_norm_that_was_not_measured_is_not_given():
    with pytest.raises(RuntimeError, match="only with clip_norm or skip_nonfinite"):
        _ = FusedOptimizer(nn.SGD([parameter([1.0])])).grad_norm


def test_a_norm_that_was_read_stays_as_it_was():
    fused, norms = FusedOptimizer(nn.SGD([parameter([1.0])]), clip_norm=float("inf")), []
    for value in (2.0, 3.0):
        fused((tensor([value]),))
        norms.append(fused.grad_norm)
    assert [norm.item() for norm in norms] == [2, 3]


def test_a_bad_setting_of_a_group_is_not_kept():
    fused = FusedOptimizer(mint.optim.AdamW([parameter([1.0])], betas=(0.5, 0.75)))
    for key, value in {"betas": (1.0, 0.5), "amsgrad": True, "lr": -1.0}.items():
        with pytest.raises(ValueError, match=key):
            fused.param_groups[0][key] = value
    assert fused.optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    fused((tensor([1.0]),))


@pytest.mark.parametrize("wrapper", [FusedOptimizer, LARS])
@pytest.mark.parametrize("key", ["lr", "momentum"])
def test_groups_that_share_a_setting_say_so(wrapper, key):
    given = [{"params": [parameter([1.0])], "weight_decay": decay} for decay in (0.0, 0.1)]
    groups = wrapper(nn.Momentum(given, 0.5, 0.5)).param_groups
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for value, group in itertools.product((0.25, 0.5), groups):
            group[key] = value
    groups[0][key] *= 0.5
    with pytest.warns(UserWarning, match=f"0 and 1 share one {key}, so 0.125 replaces 0.25"):
        groups[1][key] *= 0.5


def test_a_scheduled_rate_is_not_in_a_group():
    group = FusedOptimizer(nn.SGD([parameter([1.0])], [0.5, 0.25])).param_groups[0]
    with pytest.raises(KeyError, match="lr cannot be read: it follows a schedule"):
        _ = group["lr"]
    assert group.get("lr") is None


def test_no_assignment_is_ignored():
    w = parameter([0.0])
    fused = FusedOptimizer(nn.Adam([w], 0.5))
    for name in ("optimizer", "ema", "clip_norm", "beta1", "eps", "weight_decay"):
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(fused, name, tensor(0.5))
    with pytest.warns(UserWarning, match="betas has no effect"):
        fused.param_groups[0]["betas"] = (0.5, 0.5)
    fused.learning_rate = parameter(0.25)
    fused((tensor([1.0]),))
    assert w.item() == pytest.approx(-0.25)


def test_a_folded_ema_is_not_updated_twice(compiled):
    model = opt.model()
    ema = opt.ema_of(model)
    callback, grads = msf.train.EMACallback(ema), opt.scaled("SGD", opt.gradients(1)[0])
    first = FusedOptimizer(opt.built("SGD", model), ema=ema)

    def update(x):
        ema.update()
        return x

    for twice in (
        lambda: compiled(update)(grads[0]),
        lambda: msf.train.EMACallback(ema),
        lambda: callback.on_train_begin(None),
    ):
        with pytest.raises(RuntimeError, match="would do it twice"):
            twice()

    second = FusedOptimizer(opt.built("SGD", model), ema=ema)
    with pytest.raises(RuntimeError, match="another FusedOptimizer"):
        compiled(opt.step_of(first))(*grads)
    compiled(opt.step_of(second))(*grads)
    assert ema.step.asnumpy() == 1


def test_no_eager_step_on_the_averaged_weights():
    fused = opt.in_full("Adam", opt.model())
    with fused.ema.averaged(), pytest.raises(RuntimeError, match="needs the live weights"):
        fused(opt.scaled("Adam", opt.gradients(1)[0]))
