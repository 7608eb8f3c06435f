"""Builds, checks and times the CUDA kernels, with PyTorch and without MindSpore.

Run it as `python bench/cuda`. It needs a GPU, nvcc and CMake.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The package's NumPy-only modules, without the __init__.py that imports MindSpore.
package = sys.modules["mindspore_fused"] = types.ModuleType("mindspore_fused")
package.__path__ = [str(ROOT / "mindspore_fused")]

import speed  # noqa: E402
import torch  # noqa: E402
from torch_device import TorchDevice  # noqa: E402

from mindspore_fused._catalog import SAMPLES  # noqa: E402
from mindspore_fused._catalog._sample import FLOATS, Sample  # noqa: E402
from mindspore_fused._probes import Mismatch, is_accepted, probe  # noqa: E402


def build() -> Path:
    architecture = "{}{}".format(*torch.cuda.get_device_capability())
    tree, environment = ROOT / "build" / "bench-cuda", {"CUDAARCHS": architecture, **os.environ}
    options = ["-DMSF_CUDA=ON", "-DMSF_PYTHON=OFF", "-DCMAKE_CUDA_FLAGS=-lineinfo"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tree, *options], check=True, env=environment)
    subprocess.run(["cmake", "--build", tree, "--target", "msf_cuda", "-j8"], check=True)
    return tree / "libmsf_cuda.so"


def check(device: TorchDevice, samples: list[Sample]) -> bool:
    cases = [(s, d) for d in FLOATS for s in samples if is_accepted(device.entry_points, s, d)]
    failures, total = 0, len(cases)
    for sample, dtype in cases:
        try:
            probe(device, sample, dtype)
        except Mismatch as mismatch:
            failures += 1
            print(f"{sample}: {mismatch}")
    print(f"{total - failures} of {total} checks match float64", flush=True)
    return failures == 0


def sanitize(library: Path) -> bool:
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on PATH, so memory errors and races were NOT looked for")
        return True
    # Without its cache PyTorch gives each tensor an allocation, whose ends the tool can see.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    checks = [sys.executable, Path(__file__).parent, "--library", library, "--steps", "edges"]
    commands = [
        ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *checks]
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    return not any([process.wait() for process in processes])  # noqa: C419 (waits for all)


def main() -> int:
    steps = ("edges", "large", "speed", "sanitize")
    parser = argparse.ArgumentParser("python bench/cuda", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--library", type=Path, help="use this library, and build none")
    parser.add_argument("--emulated", action="store_true", help="the library runs on the CPU")
    args = parser.parse_args()
    if args.emulated and not args.library:
        parser.error("--emulated needs --library")
    if not (args.emulated or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU")

    library = args.library or build()
    device = TorchDevice(library, "cpu" if args.emulated else "cuda")
    actions = {
        "edges": lambda: check(
            device, [s for op in SAMPLES.values() for s in (*op.variants, *op.edges)]
        ),
        # Many blocks at once, which no emulator has.
        "large": lambda: check(device, [s for op in SAMPLES.values() for s in op.large]),
        "speed": lambda: speed.report(device),
        "sanitize": lambda: sanitize(library),
    }
    failed = [step for step in args.steps if not actions[step]()]
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
