"""A linear model for the private step, its float64 twin, and a worker of a data-parallel run."""

import sys

import mindspore as ms
import numpy as np
from mindspore import communication, nn

import mindspore_fused as msf
from tests.numeric import exact, tensor

ROWS = 8


class Regression(nn.Cell):
    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        self.weight = ms.Parameter(tensor(rng.normal(size=(3, 2))), "weight")
        self.offset = ms.Parameter(tensor(rng.normal(size=2)), "offset")

    def construct(self, x, y):
        return ms.ops.square(ms.ops.matmul(x, self.weight) + self.offset - y).mean()


def batch(seed=1, rows=ROWS):
    """The rows' gradients have norms from well below 3 to well above."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)) * np.geomspace(0.05, 4, rows)[:, None]
    return tensor(x), tensor(rng.normal(size=(rows, 2)))


def clipped_mean(weights, inputs, count, bound):
    """In float64: the mean loss, the mean of the clipped gradients, and the unclipped share."""
    loss, sums, unclipped = 0.0, [np.zeros_like(w) for w in weights], 0
    for x, y in zip(*(np.split(column, count) for column in exact(inputs))):
        error = x @ weights[0] + weights[1] - y
        grads = 2 * x.T @ error / error.size, 2 * error.sum(0) / error.size
        norm = np.sqrt(sum((g**2).sum() for g in grads))
        loss += (error**2).mean()
        if np.isfinite(norm):
            sums = [s + g * min(1, bound / norm) for s, g in zip(sums, grads)]
            unclipped += norm <= bound
    return loss / count, [s / count for s in sums], unclipped / count


def sgd(weights):
    return msf.nn.FusedOptimizer(nn.SGD(weights, 1.0))


def step_for(network, optimizer=sgd, **options):
    trainer = optimizer(network.trainable_params())
    return msf.train.PrivateTrainOneStepCell(network, trainer, **options)


class Flat(nn.Cell):
    """Its gradients are zero, so that a step of SGD moves it by the noise alone."""

    def __init__(self, size=20_000):
        super().__init__()
        self.first = ms.Parameter(tensor(np.zeros(size)), "first")
        self.second = ms.Parameter(tensor(np.zeros(size)), "second")

    def construct(self, x, y):
        return (self.first + self.second).sum() * 0 + x.sum() * 0


def movement(step, inputs):
    before = np.stack(exact(step.weights))
    step(*inputs)
    return before - np.stack(exact(step.weights))


def work(directory):
    ms.set_context(mode=ms.GRAPH_MODE)
    communication.init()
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    rank = communication.get_rank()
    clip = msf.train.AdaptiveClipping(fraction_stddev=0.0)
    quiet = step_for(Regression(), norm_bound=3.0, clip_mech=clip)
    quiet(*(tensor(np.split(column, 2)[rank]) for column in exact(batch())))
    noise = msf.train.AdaGaussianRandom(1.0, 1.0, seed=1)
    moved = movement(step_for(Flat(), micro_batches=1, noise_mech=noise), batch())
    found = {"weight": quiet.weights[0], "bound": quiet.norm_bound}
    np.savez(f"{directory}/{rank}.npz", noise=moved, **{k: exact(v) for k, v in found.items()})


if __name__ == "__main__":
    work(sys.argv[1])
