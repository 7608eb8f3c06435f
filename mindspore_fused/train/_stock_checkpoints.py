"""Makes MindSpore's ModelCheckpoint keep an EMA, and finds that EMA again when a run resumes.

ModelCheckpoint offers no way in, so this file knows its private attributes.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Parameter, nn
from mindspore.train import Callback, ModelCheckpoint, RunContext

from mindspore_fused.nn import EMA
from mindspore_fused.nn._ema import warn_of_shared_prefix
from mindspore_fused.nn._model_tensors import are_equal


def savers_among(callbacks: Iterable[Callback]) -> list[ModelCheckpoint]:
    return [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]


def save_with(
    savers: Sequence[ModelCheckpoint], ema: EMA, network: nn.Cell, undo: ExitStack
) -> None:
    """Adds the EMA's keys to the checkpoints of the train network, unless that holds the EMA."""
    own, is_saved = {p.name: p for p in ema.get_parameters()}, False
    for saver in savers:
        chosen = saver._config.saved_network
        saved = {**(chosen or network).parameters_dict(), **saver._append_dict}
        if any(saved.get(name, p) is not p for name, p in own.items()):
            warn_of_shared_prefix(ema)
            return
        if chosen is None and not own.keys() <= saved.keys():
            saver._append_dict = {**saver._append_dict, **own}
            undo.push(partial(_take_back, saver, own))
        is_saved |= chosen is None or own.keys() <= saved.keys()
    if savers and not is_saved:
        warnings.warn(
            "no checkpoint will hold the average, because ModelCheckpoint's saved_network lacks "
            "the EMA. Make the EMA an attribute of that Cell, or leave saved_network out",
            stacklevel=2,
        )


def _take_back(saver: ModelCheckpoint, added: Mapping[str, Parameter], error: Any, *_: Any) -> None:
    if error is None or not saver._config.exception_save:  # That save is yet to come.
        saver._append_dict = {k: v for k, v in saver._append_dict.items() if k not in added}


def save_after(callback: Callback, earlier: Sequence[ModelCheckpoint], undo: ExitStack) -> None:
    """Delays these savers' turns, or their files would hold the average of the step before."""
    turns = [each.on_train_step_end for each in (callback, *earlier)]

    def in_turn(run_context: RunContext) -> None:
        for turn in turns:
            turn(run_context)

    _replace(callback, "on_train_step_end", in_turn, undo)
    for saver in earlier:
        _replace(saver, "on_train_step_end", lambda run_context: None, undo)


def _replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def resume_from(savers: Sequence[ModelCheckpoint], ema: EMA, network: nn.Cell) -> Path | None:
    """Loads the EMA from the savers' checkpoint that `network` was loaded from, if there is one."""
    files = {
        path: saver._config
        for saver in savers
        if hasattr(saver, "_directory")  # Not if a function gives it.
        for path in Path(saver._directory).glob(f"*.{saver._config.format}")
    }
    names = [p.name for p in ema.get_parameters()]
    for path in sorted(files, key=lambda path: path.stat().st_mtime, reverse=True):
        config = files[path]
        try:
            stored = ms.load_checkpoint(
                str(path), dec_key=config.enc_key, dec_mode=config.enc_mode, format=config.format
            )
        except (OSError, RuntimeError, ValueError):  # Then the network was not loaded from it.
            continue
        if all(name in stored for name in names) and holds(network, stored):
            ms.load_param_into_net(ema, {name: stored[name] for name in names})
            return path
    return None


def holds(network: nn.Cell, stored: Mapping[str, Parameter]) -> bool:
    """Whether each of the network's Parameters is as stored."""
    return all(p.name in stored and are_equal(p, stored[p.name]) for p in network.get_parameters())
