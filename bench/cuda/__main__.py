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

from mindspore_fused._probes import EDGES, TOLERANCE, Mismatch, Probe  # noqa: E402

# Many blocks at once, which no emulator has.
LARGE = [
    *[(op, (3_000_001, 5, 1 << 20)) for op in ("ema", "lars", "clip")],
    ("layer_norm", 4100, 1024),
    ("gelu", 2100, 256),
    ("attention", 64, "BHSD", None, (1024, 1024), 1, False, 2),
    ("attention", 128, "BSHD", None, (700, 1100), 0, True, 2),
]


def build() -> Path:
    architecture = "{}{}".format(*torch.cuda.get_device_capability())
    tree, environment = ROOT / "build" / "bench-cuda", {"CUDAARCHS": architecture, **os.environ}
    options = ["-DMSF_CUDA=ON", "-DMSF_PYTHON=OFF", "-DCMAKE_CUDA_FLAGS=-lineinfo"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tree, *options], check=True, env=environment)
    subprocess.run(["cmake", "--build", tree, "--target", "msf_cuda", "-j8"], check=True)
    return tree / "libmsf_cuda.so"


def check(device: TorchDevice, cases: list[tuple]) -> bool:
    failures = 0
    for dtype in TOLERANCE:
        for op, *args in cases:
            try:
                getattr(Probe(device, dtype), op)(*args)
            except Mismatch as mismatch:
                failures += 1
                print(f"{op}{tuple(args)!s:.80}: {mismatch}")
    total = len(cases) * len(TOLERANCE)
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
        "edges": lambda: check(device, EDGES),
        "large": lambda: check(device, LARGE),
        "speed": lambda: speed.report(device),
        "sanitize": lambda: sanitize(library),
    }
    failed = [step for step in args.steps if not actions[step]()]
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
