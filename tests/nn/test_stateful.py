"""LARS and EMA under all that a job does to them, in random order, beside a float64 model."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn

import mindspore_fused as msf
from mindspore_fused._runtime import without_amp
from tests import reference
from tests.numeric import assert_all_close, exact, tensor

SHAPES = {"first": (2, 3), "second": (4,), "bias": (1,)}
LR, DECAY, COEFFICIENT, AFTER, EVERY = 0.5, 0.1, 0.2, 3, 2


@dataclass
class Float64:
    weights: list
    velocities: list
    shadows: list
    beta: float = 0.75
    step: int = 0
    is_copying: bool = True

    def optimize(self, grads):
        settings = {"weight_decay": DECAY, "coefficient": COEFFICIENT}
        for i, (name, g) in enumerate(zip(SHAPES, reference.clip_by_global_norm(grads))):
            self.weights[i], self.velocities[i] = reference.lars(
                self.weights[i], g, self.velocities[i], LR, adapt=name != "bias", **settings
            )

    def update(self):
        self.step += 1
        if self.step % EVERY == 0:
            t = max(self.step - AFTER - 1, 0)
            decay = 0 if self.is_copying else min(self.beta, (1 + t) / (10 + t))
            self.shadows = [decay * s + (1 - decay) * w for s, w in zip(self.shadows, self.weights)]
            self.is_copying &= self.step <= AFTER


class Training(nn.Cell):
    def __init__(self, weights):
        super().__init__(auto_prefix=False)
        self.model = nn.Cell()
        for name, values in zip(SHAPES, weights):
            setattr(self.model, name, Parameter(tensor(values), name))
        momentum = nn.Momentum(self.model.trainable_params(), LR, 0.9, DECAY)
        self.lars = msf.nn.LARS(momentum, coefficient=COEFFICIENT)
        self.ema = msf.nn.EMA(self.model, 0.75, AFTER, EVERY, warmup="tensorflow")

    def construct(self, *grads):
        self.lars(msf.ops.clip_by_global_norm(grads))
        self.ema.update()
        return grads[0]


class Job:
    """Each public method is one thing that can happen. A Cell's `construct` is always eager."""

    def __init__(self, rng, folder):
        self.rng, self.path = rng, str(folder / "saved.ckpt")
        weights = self._random()
        self.want = Float64(weights, [0 * w for w in weights], list(weights))
        self.training = Training(weights)
        self.save()

    def _random(self):
        return [exact(tensor(self.rng.normal(size=shape))) for shape in SHAPES.values()]

    def _step(self, call):
        grads = self._random()
        call(*map(tensor, grads)).asnumpy()
        self.want.optimize(grads)
        self.want.update()

    def step_eagerly(self):
        self._step(self.training.construct)

    def step_compiled(self):
        ms.set_context(mode=ms.GRAPH_MODE)
        try:
            self._step(self.training)
        finally:
            ms.set_context(mode=ms.PYNATIVE_MODE)

    def update_alone(self):
        self.training.ema.update()
        self.want.update()

    def set_beta(self):
        self.training.ema.beta = self.want.beta = self.rng.choice([0.25, 0.5, 0.9])

    def swap(self):
        fails = self.rng.random() < 0.5
        with pytest.raises(RuntimeError) if fails else nullcontext(), self.training.ema.averaged():
            self._compare(self.training.model.get_parameters(), self.want.shadows)
            if fails:
                self.training.ema.update()

    def save(self):
        ms.save_checkpoint(self.training, self.path)
        self.saved = copy.deepcopy(self.want)

    def load(self):
        assert ms.load_param_into_net(self.training, ms.load_checkpoint(self.path)) == ([], [])
        self.want = copy.deepcopy(self.saved)

    def replace_a_weight(self):
        i = self.rng.integers(len(SHAPES))
        self.want.weights[i] = self._random()[i]
        self.training.lars.parameters[i].set_data(tensor(self.want.weights[i]))

    def replace_the_average(self):
        self.want.shadows, self.want.step = self._random(), int(self.rng.integers(12))
        self.want.is_copying = self.want.step // EVERY * EVERY <= AFTER
        names = self.training.ema.averaged_state()
        stored = dict(zip(names, map(tensor, self.want.shadows)))
        self.training.ema.load_averaged_state(stored, self.want.step)

    def pass_bad_gradients(self):
        with pytest.raises(ValueError, match=r"grads\[2\]"):
            self.training.construct(*map(tensor, [*self._random()[:2], [1, 2]]))

    def step_on_a_view(self):
        weight = self.training.lars.parameters[0]
        weight.set_data(tensor(exact(weight).T.copy()).T)
        with pytest.raises(ValueError, match="is a view"):
            self.training.construct(*map(tensor, self._random()))
        weight.set_data(weight.copy())

    def fail_inside_mindspore(self):
        with pytest.raises((RuntimeError, ValueError)):
            without_amp(lambda: ms.ops.matmul(tensor([1, 2]), tensor([1, 2, 3])).asnumpy())

    def _compare(self, tensors, want):
        assert_all_close(list(tensors), want, [4] * len(want))

    def _check(self):
        self._compare(self.training.model.get_parameters(), self.want.weights)
        self._compare(self.training.lars.opt.moments, self.want.velocities)
        self._compare(self.training.ema.ema_params, self.want.shadows)
        assert self.training.ema.step == self.want.step


EVENTS = [name for name in vars(Job) if name[0] != "_"] + ["step_eagerly", "step_compiled"] * 2


@pytest.mark.parametrize("seed", range(2))
def test_agrees_with_float64(binding, seed, tmp_path):
    rng = np.random.default_rng(seed)
    with binding.running("LarsUpdate", "EmaUpdate", "Copy", "ClipByGlobalNorm"):
        job = Job(rng, tmp_path)
        for event in rng.permutation(EVENTS * 6):
            print(event)
            getattr(job, event)()
            job._check()
