"""Compiles csrc/ascend/glue against the MindSpore that is running."""

from __future__ import annotations

import fcntl
import json
from functools import cache
from pathlib import Path
from typing import Any

from mindspore import ops

# A graph keeps reads in order with a write only if the written Parameter is an argument by itself,
# and an op's definition fixes how many arguments it has.
TARGETS = 64


def _definitions() -> dict[str, Any]:
    call = {"plan": "str"}
    targets = {f"target{i}": "tensor" for i in range(TARGETS)}

    def op(args: dict[str, str]) -> dict[str, Any]:
        typed = {
            name: {"dtype": dtype} for name, dtype in {**args, "tensors": "tuple[tensor]"}.items()
        }
        return {"args": typed, "returns": {"outputs": {"dtype": "tuple[tensor]"}}}

    writes = {
        "args_signature": {"rw_write": ", ".join(targets)},
        "labels": {"side_effect_mem": True},
    }
    return {"msf_launch": op(call), "msf_update": {**op({**call, **targets}), **writes}}


class _Builder(ops.CustomOpBuilder):
    def _get_op_def(self) -> list[str]:
        """Stock generates it anew in every process, which then has to compile it."""
        generated = Path(self.build_dir, self.auto_generate, "gen_custom_ops_def.cc")
        is_current = (
            generated.exists() and generated.stat().st_mtime > Path(__file__).stat().st_mtime
        )
        return [str(generated)] if is_current else list(super()._get_op_def())


@cache
def load(sources: Path, build: Path, device: str) -> Any:
    """The first call with a `build` folder takes a minute or two."""
    build.mkdir(parents=True, exist_ok=True)
    with (build / "msf.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The workers of a job all arrive at once.
        (build / "ops.yaml").write_text(json.dumps(_definitions()))  # JSON is YAML.
        return _Builder(
            "msf_ascend_glue",
            [str(sources / "ascend" / "glue" / name) for name in ("eager.cpp", "graph.cpp")],
            backend=device,
            include_paths=[str(sources)],
            # MindSpore's headers would bury an error under their warnings.
            cflags="-w" if device == "CPU" else "-w -DMSF_FOR_NPU",
            ldflags="-lmindspore_cpu" if device == "CPU" else None,
            op_def=str(build / "ops.yaml"),
            build_dir=str(build),
        ).load()
