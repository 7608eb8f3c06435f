"""Puts other values into a model for a while, and the live ones back."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from mindspore import Tensor

from mindspore_fused.nn._model_tensors import ModelTensor, overwrite, snapshot

_open: weakref.WeakSet[Swap] = weakref.WeakSet()
_numbers = itertools.count()


class Swap:
    """Sets the tensors' values aside. Several swaps of one model may end in any order."""

    def __init__(self, tensors: Sequence[ModelTensor]) -> None:
        self._put_aside = {tensor: snapshot(tensor.live) for tensor in tensors}
        self._number = next(_numbers)
        _open.add(self)

    def undo(self) -> None:
        own = {id(tensor.live): tensor for tensor in self._put_aside}
        later = [swap for swap in _open if swap._number > self._number]
        # What a later swap has set aside is not live. It takes our values, and will put them back.
        inherited: list[tuple[Swap, ModelTensor, Tensor]] = []
        for swap in sorted(later, key=lambda swap: swap._number):
            for theirs in swap._put_aside:
                if (tensor := own.pop(id(theirs.live), None)) is not None:
                    inherited.append((swap, theirs, self._put_aside[tensor]))
        overwrite(list(own.values()), [self._put_aside[tensor] for tensor in own.values()])
        for swap, theirs, values in inherited:
            swap._put_aside[theirs] = values
        _open.discard(self)
