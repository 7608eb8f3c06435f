"""bench/cuda, against the emulator and a stand-in for compute-sanitizer."""

import os
import sys
import textwrap

import pytest

from mindspore_fused._catalog import SAMPLES
from mindspore_fused._catalog._sample import FLOATS
from mindspore_fused._probes import is_accepted
from mindspore_fused.benchmark import workloads
from tests.backends import CUDA
from tests.builds import built
from tests.processes import run

pytest.importorskip("torch", reason="PyTorch 2.13 needs Python 3.10")


def bench(*options, **environment):
    emulated = ["--emulated", "--library", built("msf_cuda_emulated")]
    return run(sys.executable, "bench/cuda", *emulated, *options, check=False, **environment)


def test_checks_and_timing_run_without_mindspore(tmp_path):
    (tmp_path / "mindspore.py").write_text("raise ImportError")
    done = bench("--steps", "edges", "speed", PYTHONPATH=str(tmp_path))
    report = done.stdout
    assert done.returncode == 0, report + done.stderr
    samples = [sample for op in SAMPLES.values() for sample in (*op.variants, *op.edges)]
    total = sum(is_accepted(CUDA.backend.entry_points, s, d) for s in samples for d in FLOATS)
    assert f"edges: {total} of {total} cases passed" in report
    for extra in ("mask", "bias", "learned bias"):
        assert f"| attention 1x8x8x8 bfloat16 with {extra}, backward alone |" in report
    assert "| attention 1x8x8x8 causal bfloat16, backward alone |" in report
    assert "| clipping, AdamW and EMA 700x1500 |" in report
    assert "| noise resnet50 |" in report
    assert "| attention 1x8/2x8x8 |" in report
    for workload in workloads.declared("on_gpu"):
        assert (f"| {workload.op} " in report) == CUDA.backend.has(workload.forward.name)


def test_an_error_is_named_and_a_fresh_process_goes_on(tmp_path):
    # In the first worker PyTorch's rival fails, and like a CUDA fault keeps failing.
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
        import sys
        if sys.orig_argv[-2:] == ["--first", "0"]:
            import torch
            def layer_norm(*arguments):
                raise RuntimeError("a sticky fault")
            torch.nn.functional.layer_norm = layer_norm
        """)
    )
    done = bench("--steps", "speed", "--ops", "layer_norm", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "speed: 3 of 4 cases passed\n  FAILED layer_norm 8x8: RuntimeError" in done.stdout
    assert "| gelu" not in done.stdout


SANITIZER = """
import os, sys, time
if "--help" in sys.argv:
    sys.exit(print("{flag} arg"))
assert "{flag} kns=3msf4cuda --error-exitcode 1" in " ".join(sys.argv)
def cases(*actions):  # Stands for the worker too.
    print("@total", len(actions))
    for i in range(int(sys.argv[-1]), len(actions)):
        print("@begun case", i, flush=True)
        print(actions[i]() or "@passed", flush=True)
def fine(): pass
{behaviour}
"""


def sanitize(tmp_path, behaviour, *options, flag="--kernel-name"):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!{sys.executable}" + SANITIZER.format(flag=flag, behaviour=behaviour))
    program.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    return bench("--steps", "sanitize", "--tools", "memcheck", *options, PATH=path)


@pytest.mark.parametrize(
    ("behaviour", "status", "expected"),
    [
        ("cases(fine, fine)", 0, "memcheck: 2 of 2 cases passed"),
        ("cases(fine, os.abort, fine)", 1, "2 of 3 cases passed\n  FAILED case 1: its process"),
        ("cases(lambda: '@failed off', fine)", 1, "1 of 2 cases passed\n  FAILED case 0: off"),
        ("cases(fine, lambda: print('========= Race')); sys.exit(1)", 1, "in case 1: Race"),
        ("print('========= ERROR SUMMARY: 0 errors')", 1, "the start: its process ended early"),
        ("print('========= Error: Device not supported.'); sys.exit(1)", 0, "memcheck: SKIPPED"),
    ],
    ids=["clean", "crash", "mismatch", "finding", "nothing ran", "unsupported"],
)
def test_sanitizer_outcomes(tmp_path, behaviour, status, expected):
    done = sanitize(tmp_path, behaviour)
    assert expected in done.stdout
    assert done.returncode == status


def test_sanitizer_of_cuda_11(tmp_path):
    assert "1 of 1 cases passed" in sanitize(tmp_path, "cases(fine)", flag="--kernel-regex").stdout


def test_sanitizer_is_stopped_at_its_time_limit(tmp_path):
    done = sanitize(tmp_path, "cases(lambda: time.sleep(600), fine)", "--sanitizer-seconds", "2")
    assert "0 of 2 cases passed\n  FAILED case 0: out of time" in done.stdout
    assert done.returncode == 1
