"""The files that EmaEvalCallBack keeps in a run's directory."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn

from mindspore_fused.nn import EMA
from mindspore_fused.train._stock_checkpoints import holds

Score = dict[str, float]  # epoch, loss, top1, top5

_SCORES, _SCORES_FORMAT, _STAGING = "ema_scores.json", 1, ".saving-"


@dataclass
class Scores:
    best: Score | None = None
    best_ema: Score | None = None
    top_ema: list[Score] = field(default_factory=list)
    ema_accuracy: dict[int, float] = field(default_factory=dict)  # Top-1, by epoch.


class RunFiles:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def prepare(self) -> None:
        """Fails now if saving would, and removes what a killed save left."""
        self.directory.mkdir(parents=True, exist_ok=True)
        tempfile.mkdtemp(prefix=_STAGING, dir=self.directory)
        for left in self.directory.glob(f"{_STAGING}*/"):
            shutil.rmtree(left)

    def save(self, average: Any, scores: Scores, is_best: bool, epoch: int, network: Any) -> None:
        """`network` is None in an epoch that keeps no checkpoint."""
        files: dict[str, Any] = {"ema_best.ckpt": average} if is_best else {}
        files[_SCORES] = json.dumps({"format": _SCORES_FORMAT, **asdict(scores)})
        if network is not None:
            files |= {f"ema-{epoch}.ckpt": average, "ema_last.ckpt": average}
            files["last.ckpt"] = network  # Last, so that all that belongs to it is there.
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=self.directory) as staging:
            for name, content in files.items():
                if name == _SCORES:
                    Path(staging, name).write_text(content)
                else:
                    ms.save_checkpoint(content, str(Path(staging, name)))
            for name in files:
                os.replace(Path(staging, name), self.directory / name)

    def load_scores(self) -> Scores:
        path = self.directory / _SCORES
        if not path.exists():
            _warn(f"{path} is missing: the best scores start anew, and ema_best.ckpt with them")
            return Scores()
        try:
            return _parsed(json.loads(path.read_bytes()))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} cannot be read ({type(error).__name__}: {error}). Restore it, or delete "
                "it to start the best scores anew"
            ) from error

    def load_average(self, ema: EMA, epoch: int) -> None:
        """As it was at the end of `epoch`."""
        paths = [self.directory / name for name in (f"ema-{epoch}.ckpt", "ema_last.ckpt")]
        found = next(filter(Path.exists, paths), None)
        if found != paths[0]:
            instead = found or "the network's weights"
            _warn(f"{paths[0]} is missing: the average starts from {instead}")
        if found:
            try:
                ema.load_averaged_state(ms.load_checkpoint(str(found)))
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"{found} does not hold this network's average: {error}"
                ) from error

    def check_weights(self, network: nn.Cell, epoch: int) -> None:
        """Warns if the files show that `network` is not as it was at the end of `epoch`."""
        path = self.directory / "last.ckpt"
        names = (re.fullmatch(r"ema-(\d+)\.ckpt", file.name) for file in self.directory.glob("*"))
        latest = max((int(name[1]) for name in names if name), default=None)
        if (
            latest is None
            or not path.exists()
            or any(self.directory.glob(f"{_STAGING}*/last.ckpt"))
        ):
            return
        is_loaded = holds(network, _opened(path))
        if is_loaded and latest > epoch:
            _warn(f"{path} is from epoch {latest}, so start_epoch should be {latest + 1}")
        elif not is_loaded and latest == epoch:
            _warn(f"the network and its optimizer differ from {path}: load it to resume exactly")


def _opened(path: Path) -> Mapping[str, Any]:
    try:
        return dict(ms.load_checkpoint(str(path)))
    except (RuntimeError, ValueError):  # Then the network was not loaded from it.
        return {}


def _parsed(stored: Any) -> Scores:
    if stored.get("format") != _SCORES_FORMAT:
        raise ValueError(f"it has format {stored.get('format')}, not {_SCORES_FORMAT}")
    best, best_ema = (_score(stored[name]) for name in ("best", "best_ema"))
    top = [_score(score) for score in stored["top_ema"]]
    by_epoch = stored.get("ema_accuracy") or {score["epoch"]: score["top1"] for score in top}
    accuracy = {int(epoch): float(top1) for epoch, top1 in by_epoch.items()}
    return Scores(best, best_ema, top, dict(sorted(accuracy.items())))


def _score(stored: Any) -> Score:
    return {
        "epoch": int(stored["epoch"]),
        **{k: float(stored[k]) for k in ("loss", "top1", "top5")},
    }


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
