"""FusedOptimizer takes the steps of float64 and of each optimizer's twin."""

from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn

import mindspore_fused as msf
from mindspore_fused.nn import FusedOptimizer, _scalars
from tests.backends import BEST_CPU, FALLBACK
from tests.nn import optimizers as opt
from tests.nn.optimizers import CASES
from tests.numeric import assert_all_close, assert_close, exact, parameter, tensor
from tests.turns import jit_or_graph

DRIFT = 2e-5  # Of float32, over 200 steps.
each_optimizer = pytest.mark.parametrize("name", CASES)


def assert_follows_float64(name, steps, compiled=lambda step: step, **ema_options):
    """Clipped, averaged, and with two steps to skip, of which one is the first."""
    model, all_grads = opt.model(), opt.gradients(steps + 2)
    all_grads[0][1][69], all_grads[5][2][0] = np.inf, np.nan
    fused, want = opt.in_full(name, model, **ema_options), opt.Float64(name, weights_of(model))

    def step(*grads):
        return fused(grads), fused.grad_norm, fused.was_skipped

    run = compiled(step)
    for i, grads in enumerate(all_grads):
        _, norm, was_skipped = run(*opt.scaled(name, grads))
        want.step(grads)
        assert was_skipped.asnumpy() == (i in (0, 5))
        assert_close(norm, want.norm)
    assert_all_close(model.trainable_params(), want.weights, arithmetic=DRIFT)
    ignored = ema_options.get("ignore_names", ())
    averages = [w if n in ignored else s for n, w, s in zip(opt.SHAPES, want.weights, want.shadows)]
    assert_all_close(fused.ema.ema_params, averages, arithmetic=DRIFT)
    assert fused.ema.step.asnumpy() == steps


def weights_of(model):
    return exact(model.trainable_params())


@each_optimizer
def test_200_steps(backend, name):
    with backend.running(CASES[name].kernel + "Ema", "GlobalNorm"):
        assert_follows_float64(name, 200, ms.jit if backend is FALLBACK else lambda step: step)


@jit_or_graph
@each_optimizer
def test_in_each_mode_with_a_weight_that_has_no_shadow(compiled, name):
    with BEST_CPU.running(CASES[name].kernel, CASES[name].kernel + "Ema"):
        assert_follows_float64(name, 8, compiled, ignore_names=["table"])


@jit_or_graph
@pytest.mark.parametrize("name", ["mint.AdamW", "LARS"])
def test_each_binding_in_each_mode(binding, compiled, name):
    with binding.running(CASES[name].kernel, CASES[name].kernel + "Ema"):
        assert_follows_float64(name, 6, compiled, ignore_names=["weight"])


@pytest.mark.without_queues
@each_optimizer
def test_eager_scalars_as_on_an_accelerator(name):
    """The stand-ins for GPUs and NPUs compute nothing in MindSpore's own ops, and this does."""
    with mock.patch.object(_scalars, "is_on_cpu", return_value=False):
        assert_follows_float64(name, 8)


def _unadapted_lars(optimizer):
    return msf.nn.LARS(optimizer, lars_filter=lambda _: False)


@jit_or_graph
@pytest.mark.parametrize(
    ("wrap", "kernel"),
    [
        (FusedOptimizer, "MomentumStep"),
        (_unadapted_lars, "LarsUpdate"),
        (lambda sgd: FusedOptimizer(_unadapted_lars(sgd)), "LarsStep"),
    ],
)
def test_sgd_leaves_its_state_alone_while_the_momentum_is_0(route, compiled, wrap, kernel):
    w, twin = parameter([0.0]), parameter([0.0])
    own, stock = (nn.SGD([weight], 0.5, 0.0, dampening=0.25) for weight in (w, twin))
    wrapped, velocity, want = wrap(own), None, 0.0
    with route.running(kernel):
        step = compiled(opt.step_of(wrapped))
        for g, momentum in enumerate((0.0, 0.0, 0.5, 0.75, 0.0, 0.5), start=1):
            wrapped.param_groups[0]["momentum"] = momentum
            step(tensor([g]))
            ms.ops.assign(stock.momentum, tensor(momentum))
            stock((tensor([g]),))
            if momentum:
                velocity = g if velocity is None else momentum * velocity + 0.75 * g
            want -= 0.5 * (velocity if momentum else g)
            assert w.item() == twin.item() == want
            assert own.accum[0].item() == stock.accum[0].item()
            assert own.stat[0].item() == stock.stat[0].item()


def pytorch_twin(name):
    torch = pytest.importorskip("torch", reason="PyTorch 2.13 needs Python 3.10")

    def run(weights, all_grads):
        own = [torch.tensor(w, dtype=torch.float32) for w in weights]
        twin = getattr(torch.optim, name)(
            opt.groups(own), opt.RATES[0], (opt.BETA1, opt.BETA2), opt.EPSILON
        )
        for grads in all_grads:
            for weight, grad in zip(own, grads):
                weight.grad = torch.tensor(grad, dtype=torch.float32)
            twin.step()
        return [w.numpy() for w in own]

    return run


PYTORCH = {"mint.AdamW": "AdamW", "mint.Adam": "Adam"}
ON_CPU = [name for name in CASES if name not in (*PYTORCH, "Lamb")]  # The others have no kernel.


@pytest.mark.without_queues
@pytest.mark.parametrize("name", [*PYTORCH, *ON_CPU])
def test_200_steps_of_the_twin(name):
    model, all_grads = opt.model(), opt.gradients(200)
    if name in PYTORCH:
        want = pytorch_twin(PYTORCH[name])(weights_of(model), all_grads)
    else:
        twin_model = opt.model()
        twin = opt.built(name, twin_model)
        for grads in all_grads:
            twin(opt.scaled(name, grads))
        want = weights_of(twin_model)
    fused = FusedOptimizer(opt.built(name, model))
    with BEST_CPU.running(CASES[name].kernel):
        for grads in all_grads:
            fused(opt.scaled(name, grads))
    assert_all_close(model.trainable_params(), want, arithmetic=DRIFT)


@pytest.mark.parametrize("name", ON_CPU)
def test_checkpoints_move_both_ways(tmp_path, name):
    """Stock, then fused, then stock again, each built anew from the last one's file."""
    want, path = opt.Float64(name, weights_of(opt.model()), clips=False), str(tmp_path / "a.ckpt")
    for turn, wrap in enumerate((lambda given: given, FusedOptimizer, lambda given: given)):
        model = opt.model()
        optimizer = wrap(opt.built(name, model))
        both = nn.TrainOneStepCell(model, optimizer)
        if turn:
            assert ms.load_param_into_net(both, ms.load_checkpoint(path)) == ([], [])
        for grads in opt.gradients(3, seed=turn):
            optimizer(opt.scaled(name, grads))
            want.step(grads)
        ms.save_checkpoint(both, path)
    assert_all_close(model.trainable_params(), want.weights)


@each_optimizer
def test_keys_are_the_optimizers_own_inside_any_cell(name):
    def keys(wrap):
        outer, model = nn.Cell(), opt.model()
        outer.model, outer.optimizer = model, wrap(opt.built(name, model))
        return sorted(p.name for p in outer.get_parameters())

    assert keys(FusedOptimizer) == keys(lambda given: given)


def test_mint_adamw_counts_from_minus_one_as_stock_does():
    fused = FusedOptimizer(opt.built("mint.AdamW", opt.model()))
    assert exact(fused.optimizer.state_step) == -1
    fused(opt.scaled("mint.AdamW", opt.gradients(1)[0]))
    assert exact(fused.optimizer.state_step) == 0


@each_optimizer
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_skipped_step_changes_no_bit(route, name, bad):
    model, (first, second) = opt.model(), opt.gradients(2)
    model.statistic = ms.Parameter(tensor([1.0]), "statistic", requires_grad=False)
    second[0][4, 6] = bad
    with route.running(CASES[name].kernel + "Ema"):
        fused = opt.in_full(name, model)
        for grads in (first, second):  # The EMA would act on the second.
            model.statistic.set_data(model.statistic + 1)
            before = opt.bits(fused)
            fused(opt.scaled(name, grads))
            assert (opt.bits(fused) == before) == (grads is second)


def test_without_skipping_a_nan_stays_visible(backend):
    w = parameter([1.0, 2.0])
    with backend.running("AdamStep"):
        fused = FusedOptimizer(mint.optim.AdamW([w]), clip_norm=1.0)
        fused((tensor([np.nan, 1.0]),))
        assert np.isnan(exact(w)).all()
        assert not fused.was_skipped


@pytest.mark.parametrize("dtype", [ms.float32, ms.float16, ms.bfloat16])
def test_gradients_are_only_read(backend, dtype):
    w, grad = parameter([1.0, 2.0]), tensor([300, 400], dtype)
    with backend.running("MomentumStep"):
        fused = FusedOptimizer(nn.Momentum([w], 1.0, 0.9), clip_norm=1.0)
        fused((grad,))
        assert_close(w, [0.4, 1.2])
    assert exact([grad, fused.grad_norm])[0].tolist() == [300, 400]
    assert_close(fused.grad_norm, 500)


def test_lamb_moves_a_weight_of_zero(backend):
    w = parameter([0.0, 0.0])
    with backend.running("LambStep"):
        FusedOptimizer(nn.Lamb([w], 0.1))((tensor([3, 4]),))
        assert_close(w, [-0.1, -0.1])


def test_a_missing_gradient_is_refused(route):
    a, b, one = parameter([0.0]), parameter([0.0]), tensor([1.0])
    with route.running("AdamStep"):
        fused = FusedOptimizer(mint.optim.AdamW([a, b], 0.1, weight_decay=0.0))
        with pytest.raises(TypeError, match=r"gradients\[1\] must be a Tensor, not NoneType"):
            fused((one, None))
        fused((one, one))
        assert_all_close([a, b], [[-0.1], [-0.1]])


@jit_or_graph
@pytest.mark.parametrize("step", [1, 1000, 123_457])
def test_bias_corrections_keep_their_precision(binding, compiled, step):
    """In float32, 1 - 0.999999 is 1.3% off."""
    w, beta1, beta2 = parameter([0.0]), 0.9, 0.999999
    with binding.running("AdamStep"):
        fused = FusedOptimizer(mint.optim.AdamW([w], 1.0, betas=(beta1, beta2), eps=0.0))
        fused.state_step.set_data(tensor([step - 2]))
        compiled(opt.step_of(fused))(tensor([0.5]))
        m, v = ((1 - beta) / (1 - beta**step) for beta in (beta1, beta2))
        assert_close(w, [-m / v**0.5], arithmetic=1e-6)


def test_nesterov_is_applied_though_stock_ignores_it():
    w = parameter([0.0])
    FusedOptimizer(nn.Momentum([w], 1.0, 0.9, use_nesterov=True))((tensor([1.0]),))
    assert_close(w, [-1.9])


def test_0d_and_infinite_weights(backend):
    model = nn.Cell()
    model.b, model.c = parameter(1.0), parameter([-np.inf])
    with backend.running("AdamStepEma"):
        ema = msf.nn.EMA(model, 0.5, None, 1, warmup=None)
        adam = mint.optim.Adam(model.trainable_params(), 0.5)
        FusedOptimizer(adam, ema=ema)((tensor(2.0), tensor([0.0])))
        assert_all_close([model.b, *ema.ema_params], [0.5, 0.75, [-np.inf]])


@jit_or_graph
@pytest.mark.parametrize("buffers", ["average", "copy", "ignore"])
def test_the_ema_is_as_if_updated_after_the_step(compiled, buffers):
    def run(is_folded):
        model = nn.SequentialCell(nn.Dense(2, 2, "ones", "ones"), nn.BatchNorm1d(2))
        ema = msf.nn.EMA(model, 0.9, 1, 2, buffers=buffers)
        adam = nn.AdamWeightDecay(model.trainable_params(), 0.1)
        fused = FusedOptimizer(adam, ema=ema if is_folded else None)

        def step(*grads):
            ms.ops.assign_add(mean, grads[1])
            fused(grads)
            if not is_folded:
                ema.update()
            return grads[0]

        mean, stepping = model[1].moving_mean, compiled(step)
        for i in range(8):
            stepping(*[tensor(np.full(p.shape, i - 2)) for p in adam.parameters])
        return opt.bits(ema)

    assert run(True) == run(False)


class Halving(nn.Cell):
    def construct(self, step):
        return 0.5 ** step.astype(ms.float32)


@jit_or_graph
@pytest.mark.parametrize("name", ["AdamWeightDecay", "Lamb", "LARS"])
def test_mindspores_schedules(compiled, name):
    model, rates = opt.model(), [0.1, 0.02, 0.3]
    groups = opt.groups(model.trainable_params())
    groups[0]["weight_decay"], groups[1]["lr"] = Halving(), rates
    fused, want = (
        FusedOptimizer(CASES[name].build(groups)),
        opt.Float64(name, weights_of(model), False),
    )
    step = compiled(opt.step_of(fused))
    for i, grads in enumerate(opt.gradients(3)):
        step(*opt.scaled(name, grads))
        want.step(grads, (*opt.RATES[:2], rates[i]), (0.5**i, 0.5**i, opt.DECAYS[2]))
    assert_all_close(model.trainable_params(), want.weights)


@jit_or_graph
@pytest.mark.parametrize("name", ["mint.AdamW", "Adam", "LARS"])
def test_cosine_schedules_reach_a_compiled_step(compiled, name):
    model = opt.model()
    fused, want = (
        FusedOptimizer(opt.built(name, model)),
        opt.Float64(name, weights_of(model), False),
    )
    schedules = [
        msf.train.CosineScheduler(fused, 0, 4, key, final_value=0.0)
        for key in ("lr", "weight_decay")
    ]
    step = compiled(opt.step_of(fused))
    for i, grads in enumerate(opt.gradients(4)):
        for schedule in schedules:
            schedule.step()
        step(*opt.scaled(name, grads))
        share = (1 + np.cos(np.pi * i / 4)) / 2
        want.step(grads, np.multiply(opt.RATES, share), np.multiply(opt.DECAYS, share))
    assert_all_close(model.trainable_params(), want.weights)


@pytest.mark.parametrize("name", ["mint.AdamW", "Adam"])
def test_a_rate_that_was_read_stays_as_it_was(name):
    group, rates = FusedOptimizer(opt.built(name, opt.model())).param_groups[1], []
    base = group["lr"]
    for share in (0, 0.5, tensor(1.0)):
        group["lr"] = base * share
        rates.append(group["lr"])
    assert rates == [0, 0.025, 0.05]


def test_an_eager_step_follows_the_wrapped_groups():
    model, (first, second, third) = opt.model(), opt.gradients(3)
    adamw = opt.built("mint.AdamW", model)
    fused, want = FusedOptimizer(adamw), opt.Float64("mint.AdamW", weights_of(model), False)
    ms.experimental.optim.lr_scheduler.ConstantLR(adamw, factor=0.5)
    fused(opt.scaled("mint.AdamW", first))
    want.step(first, np.multiply(opt.RATES, 0.5))
    for grads, rate in ((second, 0.25), (third, tensor(0.25))):
        for group in adamw.param_groups:
            group["lr"], group["weight_decay"] = rate, 0.5
        fused(opt.scaled("mint.AdamW", grads))
        want.step(grads, [0.25] * 3, [0.5] * 3)
    assert_all_close(model.trainable_params(), want.weights)


@pytest.mark.parametrize("name", ["mint.AdamW", "Adam", "SGD"])
def test_to_float_leaves_the_step_in_float32(route, mode, name):
    class Step(nn.Cell):
        def __init__(self, fused):
            super().__init__(auto_prefix=False)
            self.fused = fused

        def construct(self, *grads):
            return self.fused(grads)

    model = opt.model()
    with route.running(CASES[name].kernel + "Ema"):
        step = Step(opt.in_full(name, model)).to_float(ms.float16)
        want = opt.Float64(name, weights_of(model))
        for grads in opt.gradients(6):
            rounded = [np.float64(np.float16(g)) for g in grads]
            step(*opt.scaled(name, rounded))
            want.step(rounded)
        assert_all_close(model.trainable_params(), want.weights)
        assert_all_close(step.fused.ema.ema_params, want.shadows)


def test_a_long_list_compiles():
    model = nn.Cell()
    for i in range(600):
        setattr(model, f"w{i}", parameter([1.0]))
    weights = model.trainable_params()
    ema = msf.nn.EMA(model, 0.5, None, 1, ignore_names=[weights[7].name], warmup=None)
    fused = FusedOptimizer(mint.optim.Adam(weights, 0.5), clip_norm=1.0, ema=ema)
    with BEST_CPU.running("AdamStepEma"):
        ms.jit(opt.step_of(fused))(*[tensor([1.0])] * 600)
        assert_all_close(ema.ema_params, [[0.5 if i == 7 else 0.75] for i in range(600)])
