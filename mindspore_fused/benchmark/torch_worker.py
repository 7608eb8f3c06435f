"""A workload on PyTorch. Runs as a script, so that no MindSpore thread shares its process."""

from __future__ import annotations

import pickle
import sys
import time
import types
from pathlib import Path
from typing import Any

import torch


class Worker:
    def version(self, threads: int) -> str:
        torch.set_num_threads(threads)
        return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"

    def load(
        self, make: Any, options: Any, sets: Any, dtype: str, backward: bool, is_update: bool
    ) -> None:
        def convert(values: Any) -> Any:
            if isinstance(values, list):
                return [convert(item) for item in values]
            return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=backward)

        self.function, self.backward, self.is_update = make(torch, **options), backward, is_update
        self.sets = [convert(sets[0])] * len(sets) if is_update else convert(sets)

    def _call(self, args: Any) -> Any:
        if self.backward:
            *inputs, dout = args
            out = self.function(*inputs)
            return [out, *torch.autograd.grad(out, inputs, dout)]
        out = self.function(*args)
        return args[0] if self.is_update else [out] if torch.is_tensor(out) else out

    def first_results(self) -> Any:
        results = [self._call(args) for args in self.sets]
        return [t.detach().float().numpy() for t in results[0]]

    def seconds_per_call(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            # Each result lives until the last is made, as in MindSpore's graph.
            list(map(self._call, self.sets))
        return (time.perf_counter() - start) / count / len(self.sets)


if __name__ == "__main__":
    # The package's NumPy-only modules, without the __init__.py that imports MindSpore.
    package = sys.modules["mindspore_fused"] = types.ModuleType("mindspore_fused")
    package.__path__ = [str(Path(__file__).resolve().parents[1])]
    worker, replies, sys.stdout = Worker(), sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, args = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(worker, method)(*args)
        except Exception as error:
            reply = RuntimeError(str(error))
        pickle.dump(reply, replies)
        replies.flush()
