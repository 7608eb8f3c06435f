"""Eager steps whose settings keep changing neither grow memory nor wait for the device."""

import ctypes
import math
import re
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._catalog.accumulate import accumulated
from mindspore_fused._catalog.ema import EMA_UPDATE
from mindspore_fused._catalog.noise import normals
from mindspore_fused._runtime import Kernel
from mindspore_fused.ops._noise import add_noise
from tests import reference
from tests.emulators.gpu_plugin import device as gpu
from tests.nn import optimizers
from tests.numeric import assert_all_close, assert_close, exact, normal, parameter, tensor

STEPS, WARM_UP = 2000, 5
# MindSpore frees its records of eager calls some 3 MB at a time. A kept graph takes 50 kB or more.
MOST_GROWTH_KB = 6000
DRIFT = 1e-4  # Of float32, over so many steps.
RNG = np.random.default_rng(0)


def resident_kb():
    """The emulated device's memory is part of it."""
    ctypes.CDLL(None).malloc_trim(0)  # Else a leak could hide in what earlier tests have freed.
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(step, count):
    """The growth of memory and the traffic in the last `count` calls of `step(i)`."""
    for i in range(WARM_UP):
        step(i)
    with gpu.traffic() as traffic:
        before = resident_kb()
        for i in range(WARM_UP, WARM_UP + count):
            step(i)
    return resident_kb() - before, traffic


def assert_steady(step, *kernels, count=STEPS):
    """Our kernels alone did the work, so their values can be checked afterwards."""
    with gpu.running(*kernels):
        growth, traffic = measured(step, count)
    assert growth < MOST_GROWTH_KB
    assert (traffic.downloads, traffic.waits, traffic.stock_kernels) == (0, 0, 0)


def assert_never_waits(step, *kernels):
    with gpu.running(*kernels):
        traffic = measured(step, 5)[1]
    assert (traffic.downloads, traffic.waits) == (0, 0)


def changing(i):
    """In (0, 1), and different for each step."""
    return 0.5 + 0.4 * math.sin(i)


def weights():
    return parameter(RNG.normal(size=40))


def test_mindspore_keeps_a_graph_for_each_number():
    """Why settings become Tensors. It also shows that the measures can fail."""
    op, shadow, param = gpu.backend.bind(Kernel(EMA_UPDATE, length=1)), weights(), weights()
    growth, traffic = measured(lambda i: op(shadow, param, changing(i)), STEPS // 4)
    assert growth > MOST_GROWTH_KB
    assert traffic.waits >= STEPS // 4


@pytest.mark.without_queues
def test_ema_update():
    shadow, params = weights(), [weights(), weights()]
    want, sources = exact(shadow), exact(params)
    assert_steady(lambda i: msf.ops.ema_update([shadow], [params[i % 2]], changing(i)), "EmaUpdate")
    for i in range(WARM_UP + STEPS):
        want = reference.ema(want, sources[i % 2], changing(i))
    assert_close(shadow, want)


@pytest.mark.without_queues
def test_lars_update():
    w, v, grad = weights(), weights(), normal(RNG, 40)
    want, g = exact([w, v]), exact(grad)

    def settings(i):
        return {"lr": changing(i), "momentum": changing(2 * i), "weight_decay": changing(3 * i)}

    assert_steady(lambda i: msf.ops.lars_update([w], [grad], [v], **settings(i)), "LarsUpdate")
    for i in range(WARM_UP + STEPS):
        want = reference.lars(want[0], g, want[1], **settings(i))
    assert_close(w, want[0], arithmetic=DRIFT)


@pytest.mark.without_queues
def test_accumulating_and_noising():
    total, grad, key = weights(), normal(RNG, 40), tensor([1, 2], ms.int32)
    want, z = exact(total), normals((1, 2), (1, 2), 0, 0, 40)

    def step(i):
        msf.ops.clip_and_accumulate([total], [grad], changing(i))
        add_noise([total], key, key, changing(2 * i), changing(3 * i))

    assert_steady(step, "ClipAndAccumulate", "AddNoise")
    for i in range(WARM_UP + STEPS):
        (want,) = accumulated([want], [exact(grad)], changing(i))
        want = (want + changing(2 * i) * z) * changing(3 * i)
    assert_close(total, want)


@pytest.mark.without_queues
def test_clipping():
    x, last = normal(RNG, 40), SimpleNamespace()

    def step(i):
        last.limit, last.result = changing(i), msf.ops.clip_by_global_norm(x, changing(i))

    assert_steady(step, "ClipByGlobalNorm")
    assert_close(last.result, exact(x) * last.limit / np.linalg.norm(exact(x)))


def test_settings_of_differentiable_ops():
    x, q, dx = normal(RNG, (1, 8)), normal(RNG, (1, 1, 2, 8)), normal(RNG, (1, 8))
    grad = ms.ops.GradOperation(sens_param=True)

    def step(i):
        msf.ops.attention(q, q, q, scale=changing(i))
        grad(lambda x: msf.ops.layer_norm(x, (8,), eps=changing(i)))(x, dx)

    assert_never_waits(step, "AttentionBHSD", "LayerNormGrad")


@pytest.mark.without_queues
def test_ema_with_a_schedule():
    model = nn.Dense(8, 5, has_bias=False)
    ema = msf.nn.EMA(model, 0.5, update_after_step=None, update_every=2, warmup=None)
    schedule = msf.train.PlainCosineScheduler(ema, "beta", 0, STEPS, False, None, 0.99, 0.9999)
    want = exact(model.weight)
    model.weight.set_data(normal(RNG, (5, 8)))

    def step(_):
        schedule.step()
        ema.update()

    assert_steady(step, "EmaUpdate")
    for i in range(1, WARM_UP + STEPS, 2):
        want = reference.ema(want, exact(model.weight), schedule[i][0])
    assert_close(ema.averaged_state()["weight"], want, arithmetic=DRIFT)
    assert ema.step.asnumpy() == WARM_UP + STEPS


@pytest.mark.without_queues
def test_lars_with_schedules():
    w, grad = weights(), normal(RNG, 40)
    want, g = (exact(w), 0), exact(grad)
    lars = msf.nn.LARS(nn.Momentum([w], 1.0, 0.9, weight_decay=0.1))
    schedules = {
        key: msf.train.CosineScheduler(lars, 0, STEPS, key, final_value=0.01)
        for key in ("lr", "weight_decay")
    }

    def step(_):
        for schedule in schedules.values():
            schedule.step()
        lars((grad,))

    with gpu.running("LarsUpdate"):
        growth, traffic = measured(step, STEPS)
    assert growth < MOST_GROWTH_KB
    assert (traffic.downloads, traffic.waits) == (0, 0)
    for i in range(WARM_UP + STEPS):
        settings = {key: schedule[i][0] for key, schedule in schedules.items()}
        want = reference.lars(want[0], g, want[1], **settings)
    assert_close(w, want[0], arithmetic=DRIFT)


class Rising(nn.Cell):
    def __init__(self):
        super().__init__()
        self.values = tensor(np.linspace(0, 1, 20))

    def construct(self, step):
        return ms.ops.gather(self.values, step, 0)


OPTIMIZERS = {
    "listed rates": lambda a, b: nn.Momentum([a, b], [0.1] * 20, 0.9),
    "groups": lambda a, b: nn.Momentum([{"params": [a], "lr": 1.0}, {"params": [b]}], 0.1, 0.9),
    "scheduled decay": lambda a, b: nn.Momentum([a, b], 0.1, 0.9, weight_decay=Rising()),
    "dampened SGD": lambda a, b: nn.SGD([a, b], 0.1, 0.9, dampening=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lars_over_any_fused_optimizer(name):
    lars, grads = msf.nn.LARS(OPTIMIZERS[name](weights(), weights())), (normal(RNG, 40),) * 2
    assert_never_waits(lambda _: lars(grads), "LarsUpdate")


@pytest.mark.without_queues
@pytest.mark.parametrize("name", optimizers.CASES)
def test_fused_optimizer_with_all_that_it_can_do(name):
    fused = optimizers.in_full(name, optimizers.model(), ignore_names=["bias"])
    schedule = msf.train.CosineScheduler(fused, 0, STEPS, "lr", final_value=0.0)
    grads = optimizers.scaled(name, optimizers.gradients(1)[0])

    def step(_):
        schedule.step()
        fused(grads)
        return fused.grad_norm, fused.was_skipped

    assert_never_waits(step, optimizers.CASES[name].kernel + "Ema")


@pytest.mark.parametrize("name", ["mint.AdamW", "Lamb", "SGD"])
def test_fused_optimizer_compiled(name):
    """A graph would move an op that the GPU lacks to the CPU, and download its inputs."""
    step = ms.jit(optimizers.step_of(optimizers.in_full(name, optimizers.model())))
    grads = optimizers.scaled(name, optimizers.gradients(1)[0])
    with gpu.running(optimizers.CASES[name].kernel + "Ema"):
        assert measured(lambda _: step(*grads), 5)[1].downloads == 0


@pytest.mark.parametrize("warmup", ["power", "exponential"])
def test_fused_optimizer_with_each_warmup(warmup):
    model = optimizers.model()
    ema, grads = msf.nn.EMA(model, warmup=warmup), optimizers.gradients(1)[0]
    fused = msf.nn.FusedOptimizer(optimizers.built("SGD", model), ema=ema, skip_nonfinite=True)
    assert_never_waits(lambda _: fused(optimizers.scaled("SGD", grads)), "MomentumStepEma")


def test_fused_optimizer_gives_float64s_values():
    """With no setting that MindSpore's own kernels would have to compute."""
    model, weights = optimizers.model(), exact(optimizers.model().trainable_params())
    settings = optimizers.RATES[0], optimizers.BETA1, optimizers.BETA2, optimizers.EPSILON
    adam = nn.AdamWeightDecay(model.trainable_params(), *settings, optimizers.DECAYS[0])
    fused = msf.nn.FusedOptimizer(adam, ema=optimizers.ema_of(model))
    want = optimizers.Float64("AdamWeightDecay", weights, clips=False)
    with gpu.running("AdamStepEma"):
        for grads in optimizers.gradients(8):
            fused(tuple(map(tensor, grads)))
            want.step(grads, optimizers.RATES[:1] * 3, optimizers.DECAYS[:1] * 3)
    assert_all_close(
        [*model.trainable_params(), *fused.ema.ema_params], want.weights + want.shadows
    )


def test_tensor_and_listed_settings():
    a, b, grad = weights(), weights(), normal(RNG, 40)

    def step(i):
        msf.ops.ema_update([a], [b], tensor(changing(i)))
        msf.ops.lars_update([a], [grad], [b], [changing(i)], loss_scale=tensor(changing(i)))
        msf.ops.clip_by_global_norm([grad], tensor(changing(i)))

    assert_never_waits(step, "EmaUpdate", "LarsUpdate", "ClipByGlobalNorm")


def test_ema_callback():
    model = nn.Dense(8, 5)
    network = nn.TrainOneStepCell(model, nn.Momentum(model.trainable_params(), 0.1, 0.9))
    callback = msf.train.EMACallback(msf.nn.EMA(model, update_every=1))
    run = SimpleNamespace(train_network=network, cur_step_num=0)
    context = SimpleNamespace(original_args=lambda: run)
    callback.on_train_begin(context)

    def step(_):
        run.cur_step_num += 1
        callback.on_train_step_begin(context)
        callback.on_train_step_end(context)

    assert_never_waits(step, "EmaUpdate")


@pytest.mark.without_queues
def test_fallbacks_keep_no_memory():
    """They do wait, as every eager `+` does there. A kept graph would hold device memory."""
    a, b, grad = weights(), weights(), normal(RNG, 40)

    def step(i):
        msf.ops.ema_update([a], [b], changing(i))
        msf.ops.lars_update([a], [grad], [b], changing(i), momentum=changing(i))
        msf.ops.clip_by_global_norm([grad], changing(i))

    def device_bytes_after(steps):
        with msf.use_backend("fallback"), gpu.traffic() as traffic:
            for i in steps:
                step(i)
        assert traffic.stock_kernels > 0
        return ms.runtime.memory_allocated()

    assert device_bytes_after(range(5)) >= device_bytes_after(range(5, 25))
