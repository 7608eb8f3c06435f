"""Builds, checks and times the CUDA kernels, with PyTorch and without MindSpore.

Run it as `python bench/cuda`. It needs a GPU, nvcc, CMake and Ninja. It names each case that fails,
goes on with the next, and then exits with 1.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

import sanitizer
from supervisor import supervise
from without_mindspore import ROOT

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS

STEPS = ("edges", "large", "speed", "sanitize")


def build() -> Path:
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    architecture = "{}{}".format(*torch.cuda.get_device_capability())
    tree, environment = ROOT / "build" / "bench-cuda", {"CUDAARCHS": architecture, **os.environ}
    options = ["-G", "Ninja", "-DMSF_CUDA=ON", "-DMSF_PYTHON=OFF", "-DCMAKE_CUDA_FLAGS=-lineinfo"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tree, *options], check=True, env=environment)
    subprocess.run(["cmake", "--build", tree, "--target", "msf_cuda"], check=True)
    return tree / "libmsf_cuda.so"


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python bench/cuda", description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=STEPS, default=STEPS)
    add("--ops", nargs="+", choices=list(SAMPLES), default=list(SAMPLES))
    add("--dtypes", nargs="+", choices=FLOATS, default=FLOATS)
    add("--tools", nargs="+", choices=sanitizer.TOOLS, default=sanitizer.TOOLS)
    add("--case-seconds", type=float, default=90, help="a case that takes longer has failed")
    add("--sanitizer-seconds", type=float, default=240, help="for all of a tool's cases")
    add("--library", type=Path, help="use this library, and build none")
    add("--emulated", action="store_true", help="the library runs on the CPU")
    args = parser.parse_args()
    if args.emulated and not args.library:
        parser.error("--emulated needs --library")
    return args


def main() -> int:
    args = parsed_arguments()
    worker = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    worker += ["--library", str(args.library or build()), "--ops", *args.ops]
    worker += ["--dtypes", *args.dtypes, "--device", "cpu" if args.emulated else "cuda"]

    outcomes = []
    for step in args.steps:
        if step == "sanitize":
            edges = [*worker, "--step", "edges"]
            outcomes += sanitizer.run(edges, args.tools, args.sanitizer_seconds)
        else:
            command = [*worker, "--step", step]
            outcomes.append(supervise(step, command, case_seconds=args.case_seconds))
    print("", *outcomes, sep="\n")
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
