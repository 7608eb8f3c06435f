"""A short, seeded run of fuzz.cpp. docs/architecture.md has the command for a long one."""

import pytest

from tests.builds import built
from tests.processes import run


@pytest.mark.slow
def test_entry_points_compute_or_refuse(tmp_path):
    options = [
        "-seed=1",
        "-runs=10000",
        "-len_control=0",
        "-max_len=96",
        "-timeout=20",
        "-close_fd_mask=2",
        "-print_coverage=1",
    ]
    # The peak that libFuzzer watches is inherited from this process.
    options += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    report = run(built("fuzz", "fuzz"), *options, cwd=tmp_path).stderr
    reached = "".join(line for line in report.splitlines() if line.startswith("COVERED_FUNC"))
    for source in ("ema", "lars", "clip", "layer_norm", "gelu", "attention", "attention_grad"):
        assert f"csrc/cpu/{source}.cpp" in reached
