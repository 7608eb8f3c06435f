import signal
import socket
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

from tests.train import job

pytestmark = [
    pytest.mark.parametrize("mode", [ms.GRAPH_MODE], ids=["graph"], indirect=True),
    pytest.mark.usefixtures("mode"),
]


def test_killed_run_resumes_to_the_same_bits(tmp_path):
    killed = subprocess.run([sys.executable, job.__file__, tmp_path, "--kill-at=10"], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    resumed = job.train(tmp_path / "rank0", 4, start_epoch=2)
    unbroken = job.train(tmp_path / "unbroken", 4)
    np.testing.assert_array_equal(job.outcome(*resumed), job.outcome(*unbroken))
    for record in ("best", "best_ema", "top_ema"):
        assert getattr(resumed[1], record) == getattr(unbroken[1], record)


def test_killed_run_of_a_fused_optimizer_too(tmp_path):
    command = [sys.executable, job.__file__, tmp_path, "--kill-at=10", "--fused"]
    assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGKILL
    resumed = job.train_fused(tmp_path / "rank0", 4, start_epoch=2)
    unbroken = job.train_fused(tmp_path / "unbroken", 4)
    np.testing.assert_array_equal(job.outcome(*resumed), job.outcome(*unbroken))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcome_of_two_workers(directory, monkeypatch, *options):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    launcher = "msrun --worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --join=True"
    command = [*launcher.split(), f"--master_port={free_port()}", job.__file__, directory]
    subprocess.run([*command, "--data-parallel", *options], cwd=directory, check=True, timeout=300)
    first, second = (np.load(directory / f"outcome{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    return first


def test_two_workers_match_one_at_twice_the_batch(tmp_path, monkeypatch):
    both = outcome_of_two_workers(tmp_path, monkeypatch)
    np.testing.assert_allclose(both, job.outcome(*job.train(tmp_path / "alone", 4)), atol=1e-5)
    assert (tmp_path / "rank0" / "ema_last.ckpt").exists()
    assert not (tmp_path / "rank1").exists()


def test_two_workers_with_a_fused_optimizer_too(tmp_path, monkeypatch):
    both = outcome_of_two_workers(tmp_path, monkeypatch, "--fused")
    np.testing.assert_allclose(
        both, job.outcome(*job.train_fused(tmp_path / "alone", 4)), atol=1e-5
    )
