"""The random parts of a private step: the gradient's noise, and the moving bound."""

from __future__ import annotations

import math
import os
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, communication, nn, ops

from mindspore_fused._runtime import is_eager, leaf_for_rewriting, staged
from mindspore_fused.nn._state import FullPrecision, hold, state
from mindspore_fused.ops import _checks as check
from mindspore_fused.ops._noise import add_noise
from mindspore_fused.ops._numbers import as_number
from mindspore_fused.ops._precision import scalar_as
from mindspore_fused.train._privacy_ledger import Ledger

_PURPOSES = ("gradient", "share")
# A bound that reached 0 or infinity would stay there, and the square of a norm must fit float32.
LEAST_BOUND, MOST_BOUND = 1e-12, 1e12


class FixedSettings:
    """Refuses a new value for a setting. A graph would miss it, and epsilon forget the old one."""

    _settings: tuple[str, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings and vars(self).get("_is_built"):
            raise AttributeError(
                f"{name} cannot be set: build a new step, and load the old one's checkpoint into it"
            )
        super().__setattr__(name, value)


class _Generator(FullPrecision, nn.Cell):
    """Noise that no other draw, purpose or worker gets. Its key is never in a checkpoint."""

    def __init__(self, purpose: str, seed: int | None) -> None:
        super().__init__(auto_prefix=False)
        bits = secrets.randbits(64) if seed is None else _checked_seed(seed)
        key = np.array([bits % 2**32, bits >> 32], np.uint32).view(np.int32)
        draws = state(f"privacy.{purpose}_draws", np.zeros(2, np.int32))
        hold(self, _key=state(f"privacy.{purpose}_key", key))  # A dumped graph shows its constants.
        hold(
            self, _purpose=purpose, _is_seeded=seed is not None, _one_draw=Tensor([1, 0], ms.int32)
        )
        if seed is None:
            # A new process has a new key. In this one, no checkpoint must turn the count back.
            hold(self, draws=draws)
        else:
            self.draws = draws

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle gets a secret key of its own."""
        if self._is_seeded:
            return super().__reduce_ex__(protocol)
        return _Generator, (self._purpose, None)

    def add_to(self, sums: Sequence[Parameter], deviation: float | Tensor, scale: float) -> None:
        counter = self.draws + _stream(self._purpose, self._is_seeded)
        ops.assign(self.draws, self.draws + self._one_draw)
        add_noise(sums, self._key, counter, deviation, scale)


@staged
def _stream(purpose: str, is_seeded: bool) -> Tensor:
    """Workers share a seed. The system's key is shared only by the processes of a fork."""
    rank = communication.get_rank() if communication.GlobalComm.INITED else 0
    process = rank if is_seeded else os.getpid()
    return Tensor([0, process * len(_PURPOSES) + _PURPOSES.index(purpose)], ms.int32)


def _checked_seed(seed: int) -> int:
    bits = check.count("seed", seed, 0)
    if bits >= 2**64:
        raise ValueError(f"seed must be below 2**64, not {bits}")
    if bits == 0:
        warnings.warn(
            "seed=0 is a seed like any other, so anyone can compute this noise. For the system's "
            "seed, which 0 means in MindArmour, pass None",
            stacklevel=4,
        )
    return bits


def checked_bound(norm_bound: float) -> float:
    return check.number("norm_bound", as_number(norm_bound), LEAST_BOUND, MOST_BOUND)


@leaf_for_rewriting
class AdaGaussianRandom(FixedSettings, FullPrecision, nn.Cell):
    """Gaussian noise of deviation `norm_bound * multiplier`, for a `PrivateTrainOneStepCell`.

    After `t` steps the multiplier is the initial one times `1 / (1 + rate * t)` under "Time",
    `(1 - rate) ** t` under "Step", `exp(-rate * t)` under "Exp", and 1 under None. The generator is
    not cryptographic, and whoever knows `seed` can subtract the noise.
    """

    _settings = (
        "norm_bound",
        "initial_noise_multiplier",
        "noise_multiplier",
        "noise_decay_rate",
        "decay_policy",
        "seed",
    )

    def __init__(
        self,
        norm_bound: float = 1.0,
        initial_noise_multiplier: float = 1.5,
        noise_decay_rate: float = 6e-4,
        decay_policy: str | None = "Time",
        seed: int | None = None,
    ) -> None:
        super().__init__(auto_prefix=False)
        initial = as_number(initial_noise_multiplier)
        rate = check.share("noise_decay_rate", as_number(noise_decay_rate))
        check.require_one_of("decay_policy", decay_policy, ("Time", "Step", "Exp", None))
        if rate == 1 and decay_policy == "Step":
            raise ValueError('noise_decay_rate must be below 1 under "Step", or no noise is left')
        hold(
            self,
            _bound=checked_bound(norm_bound),
            _initial=check.number("initial_noise_multiplier", initial, 0, 1e12),
            # "Step" is "Exp" at another rate. In float32, 1 - rate would lose most of a small one.
            _rate=-math.log1p(-rate) if decay_policy == "Step" else rate,
            _policy=decay_policy,
        )
        self._generator = _Generator("gradient", seed)
        self._ledger = Ledger()
        hold(self, _is_built=True)

    @property
    def noise_multiplier(self) -> Tensor:
        """That of the next step, as a 0-d Tensor."""
        initial = scalar_as(self._initial, ms.float32)
        if self._policy is None:
            return initial
        decay = self._ledger.steps.astype(ms.float32).sum() * self._rate
        return initial / (1 + decay) if self._policy == "Time" else initial * ops.exp(-decay)

    def construct(self, gradients: Tensor) -> Tensor:
        """New float32 noise in the shape of `gradients`. The call counts as no step."""
        if not is_eager():
            raise RuntimeError("compiled code gets its noise through a PrivateTrainOneStepCell")
        check.require_float("gradients", gradients)
        noise = state("noise", np.zeros(gradients.shape, np.float32))
        self._generator.add_to((noise,), self.noise_multiplier * self._bound, 1.0)
        return noise * 1


@leaf_for_rewriting
class AdaptiveClipping(FixedSettings, FullPrecision, nn.Cell):
    """Moves the bound of a `PrivateTrainOneStepCell` towards a quantile of the gradients' norms.

    Each step multiplies it by `exp(-learning_rate * (b - target_quantile))`, where `b` is the share
    of micro-batches that were not clipped, plus noise of deviation `fraction_stddev`.
    """

    _settings = ("target_quantile", "learning_rate", "fraction_stddev", "seed")

    def __init__(
        self,
        target_quantile: float = 0.5,
        learning_rate: float = 0.2,
        fraction_stddev: float = 0.01,
        seed: int | None = None,
    ) -> None:
        super().__init__(auto_prefix=False)
        hold(
            self,
            _target=check.share("target_quantile", as_number(target_quantile)),
            _rate=check.divisor("learning_rate", as_number(learning_rate)),
            _deviation=check.number("fraction_stddev", as_number(fraction_stddev), 0, 1e6),
            _share=state("privacy.share", np.float32(0)),
        )
        self._generator = _Generator("share", seed)
        hold(self, _is_built=True)

    def construct(self, empirical_fraction: Tensor, norm_bound: Tensor) -> Tensor:
        """The next bound, from the share that `norm_bound` did not clip."""
        return self._moved(scalar_as(norm_bound, ms.float32), self._noised(empirical_fraction))

    def _noised(self, share: Tensor) -> Tensor:
        ops.assign(self._share, scalar_as(share, ms.float32))
        self._generator.add_to((self._share,), self._deviation, 1.0)
        return self._share * 1

    def _moved(self, bound: Tensor, share: Tensor) -> Tensor:
        moved = bound * ops.exp((self._target - share) * self._rate)
        return ops.minimum(ops.maximum(moved, LEAST_BOUND), MOST_BOUND)
