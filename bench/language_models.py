"""Times pretrained models of mindone beside PyTorch's, each side in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import importlib
import io
import multiprocessing
import os
import pstats
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

SIDES = ("PyTorch", "fused", "fused, blocking")
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = {"lr": 2e-5, "eps": 1e-6, "weight_decay": 0.01}
EMA_RATE, NEW_TOKENS = 0.001, 32


class Case(NamedTuple):
    model: str
    head: str
    shape: tuple[int, int]
    trains: bool

    def batch(self) -> dict[str, np.ndarray]:
        ids = np.random.default_rng(0).integers(1000, 20000, self.shape)
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        labels = ids if self.head == "CausalLM" else np.int32(ids[:, 0] % 2)
        return {**batch, "labels": labels} if self.trains else batch


CASES = {
    "bert-step": Case("google-bert/bert-base-uncased", "NextSentencePrediction", (4, 128), True),
    "smollm2-step": Case(LLAMA, "CausalLM", (2, 256), True),
    "gpt2-step": Case("distilbert/distilgpt2", "CausalLM", (2, 256), True),
    "smollm2-token": Case(LLAMA, "CausalLM", (1, 32), False),
}
Run = Callable[[], Any]
Side = tuple[np.ndarray, Run]  # The first logits, and what is timed.


def on_pytorch(case: Case, threads: int) -> Side:
    import torch
    import transformers

    torch.set_num_threads(threads)
    no_dropout = {"bert-base-uncased": "attention_probs_dropout_prob", "distilgpt2": "attn_pdrop"}
    settings = {setting: 0.0 for name, setting in no_dropout.items() if name in case.model}
    auto = getattr(transformers, f"AutoModelFor{case.head}")
    model = auto.from_pretrained(case.model, dtype=torch.float32, **settings)
    batch = {name: torch.tensor(values).long() for name, values in case.batch().items()}
    with torch.no_grad():
        logits = model(**batch).logits[:, -1].numpy().copy()
    if not case.trains:
        return logits, lambda: generated(model, batch)
    params = list(model.train().parameters())
    shadows = [p.detach().clone() for p in params]
    adamw = torch.optim.AdamW(params, fused=True, **ADAMW)

    def step() -> None:
        model(**batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        adamw.step()
        adamw.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(shadows, params, EMA_RATE)

    return logits, step


def on_mindspore(case: Case, blocks: bool) -> Side:
    import mindone.transformers
    import mindspore as ms

    import mindspore_fused as msf

    if blocks:
        ms.runtime.launch_blocking()
    msf.add_missing_cpu_ops()
    model = getattr(mindone.transformers, f"AutoModelFor{case.head}").from_pretrained(case.model)
    msf.fuse(model, attention_dropout=False)
    batch = {name: ms.Tensor(values) for name, values in case.batch().items()}
    logits = model(**batch, return_dict=True).logits.asnumpy()[:, -1].copy()
    if not case.trains:
        return logits, lambda: generated(model, batch)
    adamw = ms.mint.optim.AdamW(model.set_train().trainable_params(), **ADAMW)
    ema = msf.nn.EMA(model, 1 - EMA_RATE, None, 1, warmup=None)
    optimizer = msf.nn.FusedOptimizer(adamw, clip_norm=1.0, ema=ema)
    gradients = ms.grad(lambda: model(**batch)[0], None, optimizer.parameters)
    return logits, lambda: optimizer(gradients())


def generated(model: Any, batch: dict[str, Any]) -> float:
    """The seconds from the first new token to the last, for each token."""

    class Clock:
        def put(self, _: Any) -> None:
            times.append(time.perf_counter())

        def end(self) -> None: ...

    times: list[float] = []
    with contextlib.redirect_stdout(io.StringIO()):  # mindone prints a line for each token.
        model.generate(**batch, max_new_tokens=NEW_TOKENS + 1, eos_token_id=0, streamer=Clock())
    return (times[-1] - times[1]) / (len(times) - 2)


_run: Run
_imports: float  # In megabytes.


def load(side: str, case: Case, threads: int) -> np.ndarray:
    global _run, _imports
    with contextlib.redirect_stderr(io.StringIO()):
        is_ours = side != "PyTorch"
        importlib.import_module(
            "mindone.transformers" if is_ours else "transformers.modeling_utils"
        )
        _imports = peak_megabytes()
        logits, _run = (
            on_mindspore(case, "blocking" in side) if is_ours else on_pytorch(case, threads)
        )
    _run(), _run()
    return logits


def seconds(case: Case) -> float:
    time.sleep(0.2)  # The last side's threads stop spinning meanwhile.
    start = time.perf_counter()
    result = _run()
    return time.perf_counter() - start if case.trains else result


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def memory() -> str:
    return f"{peak_megabytes():7.0f} MB, of which {_imports:.0f} after the imports"


def profile() -> str:
    with cProfile.Profile() as profiler:
        _run()
    text = io.StringIO()
    pstats.Stats(profiler, stream=text).sort_stats("cumulative").print_stats(70)
    return text.getvalue()


def measure(name: str, rounds: int, threads: int, profiles: bool) -> None:
    case, spawn = CASES[name], multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in SIDES]
        want, *ours = [p.submit(load, s, case, threads).result() for s, p in zip(SIDES, processes)]
        if not (error := max(np.abs(got - want).max() for got in ours)) < 1e-3:
            raise SystemExit(f"the logits differ from PyTorch's by {error:.1e}")
        turns = [[p.submit(seconds, case).result() for p in processes] for _ in range(rounds)]
        peaks = [p.submit(memory).result() for p in processes]
        if profiles:
            print(processes[1].submit(profile).result())
    times = np.array(turns).T
    print(f"{name}: median ms, speed over PyTorch with its quartiles, and the process's peak")
    for side, own, peak in zip(SIDES, times, peaks):
        low, ratio, high = np.quantile(times[0] / own, (0.25, 0.5, 0.75))
        spread = f"({low:.2f} to {high:.2f})"
        print(f"  {side:18}{1000 * np.median(own):8.1f}{ratio:6.2f}x {spread}{peak}")


if __name__ == "__main__":
    from mindspore_fused._runtime import machine
    from mindspore_fused.benchmark.torch_side import KEEP_MEMORY

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7, help="timings of each side")
    parser.add_argument("--profile", action="store_true", help="also show where our time goes")
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="let malloc return memory, which lowers the peaks and costs page faults",
    )
    arguments, facts = parser.parse_args(), machine.describe()
    print(f"{facts['processor']}, {facts['threads']} threads, {facts['backend']}")
    os.environ.update({} if arguments.default_allocator else KEEP_MEMORY)
    for chosen in arguments.cases:
        measure(chosen, arguments.rounds, int(facts["threads"]), arguments.profile)
