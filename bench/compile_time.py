"""How the time and memory to compile a step grow with its tensors. Each point has a process."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from typing import Any

STEPS = ["stock Momentum", "LARS", "clipping", "EMA", "clipping, LARS and EMA", "LARS over Adam"]


def measure(step: str, count: int, backend: str) -> tuple[float, float, float]:
    """Seconds to the first result, the growth of the peak in MB, and seconds for a later call."""
    import mindspore as ms
    import numpy as np
    from mindspore import nn

    import mindspore_fused as msf

    class Weights(nn.Cell):
        def __init__(self, name: str) -> None:
            super().__init__(auto_prefix=False)
            values = [ms.Tensor(np.ones(4, np.float32)) for _ in range(count)]
            self.all = ms.ParameterTuple(
                ms.Parameter(v, f"{name}{i}") for i, v in enumerate(values)
            )

    class Step(nn.Cell):
        def __init__(self) -> None:
            super().__init__(auto_prefix=False)
            self.model, self.gradients = Weights("w"), Weights("g")
            self.clips, self.averages = "clipping" in step, "EMA" in step
            self.optimizes = "LARS" in step or "stock" in step
            weights = self.model.all
            stock = nn.Adam(weights) if "Adam" in step else nn.Momentum(weights, 0.1, 0.9)
            self.optimizer = msf.nn.LARS(stock) if "LARS" in step else stock
            self.ema = msf.nn.EMA(self.model, update_every=1)

        def construct(self) -> Any:
            gradients = self.gradients.all
            if self.clips:
                gradients = msf.ops.clip_by_global_norm(gradients)
            if self.optimizes:
                self.optimizer(gradients)
            if self.averages:
                self.ema.update()
            # All of them, or the graph would drop those that it does not need.
            return ms.ops.addn(gradients) if self.clips and not self.optimizes else gradients[0] * 1

    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def seconds(cell: Step) -> float:
        start = time.perf_counter()
        cell().asnumpy()
        return time.perf_counter() - start

    ms.set_context(mode=ms.GRAPH_MODE)
    with msf.use_backend(backend):
        cell, before = Step(), peak_mb()
        return seconds(cell), peak_mb() - before, min(seconds(cell) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, nargs="+", default=[500, 1500, 5000])
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--backend", choices=["native", "fallback"], default="native")
    args = parser.parse_args()
    print(f"{'Step':26}{'Tensors':>8}{'First call':>12}{'Memory':>10}{'Later calls':>13}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for step in args.steps:
            for count in args.tensors:
                first, memory, later = pool.apply(measure, (step, count, args.backend))
                print(f"{step:26}{count:8}{first:10.1f} s{memory:7.0f} MB{1000 * later:10.1f} ms")


if __name__ == "__main__":
    main()
