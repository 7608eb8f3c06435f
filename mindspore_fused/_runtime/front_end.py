"""Compiles and runs Cells to learn about them, where a failure is an answer and no news."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Callable
from unittest.mock import patch

from mindspore import nn

from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.private_apis import ModelProto, compile_cell, graph_as_bytes

_STDERR = 2


@contextmanager
def aside(*, eagerly: bool) -> Iterator[None]:
    """MindSpore's logs and error dumps are thrown away. `eagerly` overrides GRAPH_MODE and jit."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"MS_OM_PATH": scratch, "MS_JIT": "0" if eagerly else "1"}
        stack.enter_context(patch.dict(os.environ, settings))
        sys.stderr.flush()
        kept = os.dup(_STDERR)  # Its C++ writes there.
        stack.callback(os.close, kept)
        stack.callback(os.dup2, kept, _STDERR)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), _STDERR)
        yield


def runs_eagerly(call: Callable[[], Any]) -> bool:
    """Whether MindSpore has the kernels for `call` on this device. Only a try tells."""

    def run() -> None:
        result = call()
        (result[0] if isinstance(result, tuple) else result).asnumpy()

    try:
        with aside(eagerly=True):
            without_amp(run)  # It also takes the errors that are still on their way.
    except RuntimeError:  # NotImplementedError is one.
        return False
    return True


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Each compilation starts with a full collection, which takes longer than a small graph."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def mind_ir(cell: nn.Cell, args: Sequence[Any]) -> Any:
    """The Cell's graph, as an export would hold it but without the weights. No op runs."""
    with _quick_collections():
        name, _ = compile_cell(cell, *args, phase="export.mindir", do_convert=False)
        return ModelProto.FromString(graph_as_bytes(cell, name, "mind_ir"))
