"""The private step's noise, and the account of what it spends."""

import math
import re
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused.train import AdaGaussianRandom, AdaptiveClipping
from tests.backends import BEST_CPU
from tests.numeric import assert_close, exact, tensor
from tests.processes import ROOT, run
from tests.train import private
from tests.train.private import Flat, Regression, batch, clipped_mean, movement, step_for
from tests.train.test_processes import free_port

DELTA, SAMPLE_RATE = 1e-5, 0.05
ONE_ROW = batch(rows=1)
in_a_graph = pytest.mark.parametrize("mode", [ms.GRAPH_MODE], ids=["graph"], indirect=True)


def assert_deviation(noise, deviation):
    """Within five standard errors, here and below."""
    assert abs(noise.std() / deviation - 1) < 5 / math.sqrt(2 * noise.size)
    assert abs(noise.mean() / deviation) < 5 / math.sqrt(noise.size)


def assert_independent(*draws):
    correlations = np.corrcoef([draw.ravel() for draw in draws]) - np.eye(len(draws))
    assert np.abs(correlations).max() < 5 / math.sqrt(draws[0].size)


def noisy(seed, multiplier=1.0, **options):
    noise = AdaGaussianRandom(1.0, multiplier, decay_policy=None, seed=seed)
    return step_for(Flat(), noise_mech=noise, **options)


def test_each_tensor_gets_its_own_noise():
    step = step_for(Flat(100_000), noise_mech=AdaGaussianRandom(1.0, 1.0, seed=1))
    first, second = movement(step, ONE_ROW)
    assert_deviation(first, 1)
    assert_deviation(second, 1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def test_noise_is_added_once_and_follows_decay_and_bound(route, mode):
    noise = AdaGaussianRandom(2.0, 1.5, 0.5, seed=1)
    clip = AdaptiveClipping(0.5, 1.0, fraction_stddev=0.0)
    options = {"norm_bound": 2.0, "sens": 64.0, "micro_batches": 4}
    with route.running("AddNoise"):
        step = step_for(Flat(), noise_mech=noise, clip_mech=clip, **options)
        draws = [movement(step, batch()) for _ in range(3)]
    for t, draw in enumerate(draws):
        assert_deviation(draw, 2.0 * math.exp(-0.5 * t) * 1.5 / (1 + 0.5 * t) / 4)
    assert_independent(*draws)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [("Time", 1 / 1.6), ("Step", 0.7**2), ("Exp", math.exp(-0.6)), (None, 1.0)],
)
def test_decay(policy, factor):
    noise = AdaGaussianRandom(1.0, 2.0, 0.3, policy, seed=1)
    step = step_for(Flat(), noise_mech=noise)
    assert_deviation(movement(step, ONE_ROW), 2.0)
    step(*ONE_ROW)
    assert_close(noise.noise_multiplier, 2.0 * factor)
    assert_deviation(movement(step, ONE_ROW), 2.0 * factor)


def test_mechanisms_can_be_called_and_differ_under_one_seed():
    noise, clip = AdaGaussianRandom(2.0, 0.05, seed=1), AdaptiveClipping(0.25, 0.5, 0.1, seed=1)
    assert_deviation(exact(AdaGaussianRandom(2.0, 0.05, seed=2)(tensor(np.ones((99, 99))))), 0.1)
    share, bound = tensor(0.75), tensor(2.0)
    next_bound = ms.jit(clip.construct)
    bounds = np.array([exact(next_bound(share, bound)) for _ in range(500)])
    of_share = np.log(bounds / 2.0) / -0.5 + 0.25 - 0.75
    assert_deviation(of_share, 0.1)
    assert_independent(of_share[:30], np.array([exact(noise(share)) for _ in range(30)]))


def test_the_system_seeds_it_whatever_mindspore_s_seed(route):
    def first_noise():
        ms.set_seed(1)
        return movement(noisy(None), ONE_ROW)

    with route.running("AddNoise"):
        assert_independent(first_noise(), first_noise())


def test_every_bit_of_a_seed_counts():
    draws = [movement(noisy(seed), ONE_ROW) for seed in (1, 1, 2, 2**63 + 1)]
    np.testing.assert_array_equal(draws[0], draws[1])
    assert_independent(*draws[1:])


def test_seeded_run_resumes_to_the_same_bits(mode, tmp_path):
    def build():
        noise, clip = AdaGaussianRandom(noise_decay_rate=0.1, seed=1), AdaptiveClipping(seed=1)
        return step_for(Flat(), noise_mech=noise, clip_mech=clip)

    unbroken, resumed = build(), build()
    first = movement(unbroken, ONE_ROW)
    ms.save_checkpoint(unbroken, str(tmp_path / "run.ckpt"))
    ms.load_checkpoint(str(tmp_path / "run.ckpt"), resumed)
    unbroken(*ONE_ROW)
    with BEST_CPU.running("AddNoise"):
        assert_independent(first, movement(resumed, ONE_ROW))
    np.testing.assert_equal(*(exact(list(s.get_parameters())) for s in (resumed, unbroken)))


def test_unseeded_run_repeats_no_noise_even_of_lost_steps(mode, tmp_path):
    path, running, fresh = str(tmp_path / "run.ckpt"), noisy(None), noisy(None)
    draws = [movement(running, ONE_ROW)]
    ms.save_checkpoint(running, path)
    draws.append(movement(running, ONE_ROW))
    for step in (running, fresh):
        ms.load_checkpoint(path, step)
        draws.append(movement(step, ONE_ROW))
    assert_independent(*draws)


@pytest.mark.parametrize("seed", [None, 1])
def test_checkpoint_holds_no_key_and_no_sum(seed, tmp_path):
    ms.save_checkpoint(noisy(seed, clip_mech=AdaptiveClipping(seed=seed)), str(tmp_path / "a.ckpt"))
    keys = {key for key in ms.load_checkpoint(str(tmp_path / "a.ckpt")) if "privacy" in key}
    names = ["steps", "multipliers", "batch_sizes", "norm_bound"]
    names += ["gradient_draws", "share_draws"] if seed else []
    assert keys == {f"privacy.{name}" for name in names}


def test_two_workers_share_a_bound_and_no_noise(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    launcher = "msrun --worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --join=True"
    command = [*launcher.split(), f"--master_port={free_port()}", private.__file__, tmp_path]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    np.testing.assert_equal(first, second)
    weights = exact(Regression().trainable_params())
    _, grads, share = clipped_mean(weights, batch(), private.ROWS, 3.0)
    assert_close(tensor(first["weight"]), weights[0] - grads[0])
    assert_close(tensor(first["bound"]), 3.0 * math.exp(-0.2 * (share - 0.5)))
    assert_deviation(first["noise"], math.sqrt(0.5))  # The mean of equal noise would have 1.


def opacus_epsilon(*history):
    """Each entry is a multiplier and its count of steps."""
    opacus = pytest.importorskip("opacus", reason="PyTorch 2.13 needs Python 3.10")
    accountant = opacus.accountants.RDPAccountant()
    accountant.history = [(multiplier, SAMPLE_RATE, steps) for multiplier, steps in history]
    return accountant.get_epsilon(DELTA)


def spent(step, steps, inputs=ONE_ROW):
    for _ in range(steps):
        step(*inputs)
    return step.epsilon(DELTA, SAMPLE_RATE)


@in_a_graph
def test_epsilon_agrees_with_opacus(mode):
    step = noisy(1, 1.1)
    assert spent(step, 0) == 0
    assert spent(step, 300) == pytest.approx(opacus_epsilon((1.1, 300)), rel=1e-3)


@in_a_graph
def test_epsilon_counts_each_decayed_step_and_rounds_up(mode):
    step = step_for(Flat(1), noise_mech=AdaGaussianRandom(1.0, 1.2, 4e-3))
    want = opacus_epsilon(*[(1.2 / (1 + 4e-3 * t), 1) for t in range(16)])
    assert want <= spent(step, 16) <= 1.025 * want


def test_epsilon_counts_steps_before_a_resume_at_their_own_settings(tmp_path):
    before, after = noisy(None, 0.9), noisy(None, 1.4)
    spent(before, 2)
    ms.save_checkpoint(before, str(tmp_path / "run.ckpt"))
    ms.load_checkpoint(str(tmp_path / "run.ckpt"), after)
    assert spent(after, 3) == pytest.approx(opacus_epsilon((0.9, 2), (1.4, 3)), rel=1e-3)


def test_one_example_can_move_a_shared_micro_batch_by_twice_the_bound():
    def moved_by(first_target):
        network = Regression()
        for weight in network.get_parameters():
            weight.set_data(tensor(np.zeros(weight.shape)))
        step_for(network, micro_batches=1)(tensor(np.zeros((2, 3))), tensor([first_target, [9, 0]]))
        return exact(network.offset)

    assert np.linalg.norm(moved_by([0, 0]) - moved_by([-99, 0])) == pytest.approx(2)


@pytest.mark.parametrize(
    ("count", "fraction_stddev", "multiplier"),
    [(4, None, 1.0), (8, 0.1875, 1.2), (4, 1 / 3, 0.8)],
    ids=["pairs", "adaptive", "both"],
)
def test_epsilon_charges_for_shared_micro_batches_and_the_share(count, fraction_stddev, multiplier):
    clip = fraction_stddev and AdaptiveClipping(fraction_stddev=fraction_stddev)
    step = noisy(None, 2.0, micro_batches=count, clip_mech=clip)
    assert spent(step, 2, batch()) == pytest.approx(opacus_epsilon((multiplier, 2)), rel=1e-3)


def test_epsilon_is_infinite_if_anything_lacks_noise():
    assert spent(step_for(Flat()), 1) == math.inf
    assert spent(noisy(None, clip_mech=AdaptiveClipping(fraction_stddev=0.0)), 1) == math.inf


def test_epsilon_warns_of_batches_that_differ_in_size():
    step = noisy(None)
    step(*batch(rows=3))
    with pytest.warns(UserWarning, match="from 1 to 3 rows"):
        spent(step, 1)


def test_epsilon_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"mindspore-fused\[privacy\]"):
        spent(noisy(None), 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: noisy(None).epsilon(0.0, 0.1), "delta"),
        (lambda: noisy(None).epsilon(1e-5, 64), "sample_rate"),
        (lambda: AdaGaussianRandom(initial_noise_multiplier=-1.0), "initial_noise_multiplier"),
        (lambda: AdaGaussianRandom(noise_decay_rate=1.5), "noise_decay_rate"),
        (lambda: AdaGaussianRandom(noise_decay_rate=1, decay_policy="Step"), "noise_decay_rate"),
        (lambda: AdaGaussianRandom(decay_policy="time"), "decay_policy"),
        (lambda: AdaGaussianRandom(seed=-1), "seed"),
        (lambda: AdaptiveClipping(seed=2**64), "seed"),
        (lambda: AdaptiveClipping(target_quantile=50), "target_quantile"),
        (lambda: AdaptiveClipping(learning_rate=0.0), "learning_rate"),
        (lambda: AdaptiveClipping(fraction_stddev=-0.1), "fraction_stddev"),
    ],
)
def test_refused_settings(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_seed_of_zero_warns():
    with pytest.warns(UserWarning, match="MindArmour"):
        AdaGaussianRandom(seed=0)


def test_example_reaches_85_percent_at_an_epsilon_below_8():
    done = run(sys.executable, "examples/private_digits.py", "--seed=1")
    accuracy, epsilon = map(float, re.search(r"(\S+)%, at epsilon (\S+)", done.stdout).groups())
    assert "WARNING" not in done.stderr
    assert accuracy >= 85
    assert epsilon <= 8
