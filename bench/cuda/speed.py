"""Times each kernel beside PyTorch and a device copy. An emulator gets tiny sizes, as a dry run."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_device import TorchDevice

from mindspore_fused._probes import is_accepted, output_specs
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.workloads import Workload

Call = Callable[[], Any]


class Row(NamedTuple):
    name: str
    ours: Call
    theirs: Call | None
    amount: float
    unit: str  # "GB" or "GFLOP".


def _our_calls(device: TorchDevice, workload: Workload) -> tuple[list[Call], dict[str, Any]]:
    """A launch for each of the workload's kernels, and their arguments by name."""
    sample, rng = workload.sample, np.random.default_rng(0)
    named: dict[str, list[Any]] = {}
    launches: list[Call] = []

    def new(slot: Any, spec: Any) -> Any:
        if spec and slot.argument.role == "tensor" and "float" in spec.dtype:
            return torch.randn(spec.shape, dtype=getattr(torch, spec.dtype), device=device.name)
        value = sample.value(slot, spec, rng)
        return device.put(value, spec.dtype) if isinstance(value, np.ndarray) else value

    for kernel in sample.kernels:
        slots = kernel.flat_inputs(sample.length)
        for slot in [slot for slot in slots if slot.name not in named]:
            value = new(slot, sample.spec(kernel, slot, workload.dtype))
            named.setdefault(slot.name, []).append(value)
        inputs = [named[slot.name][slot.member] for slot in slots]
        launch, outputs = device.prepared(
            kernel, inputs, output_specs(sample, kernel, workload.dtype)
        )
        launch()  # A backward kernel reads what the forward one saved.
        launches.append(launch)
        named |= {name: [output] for name, output in zip(kernel.outputs, outputs)}
    return launches, named


def _their_calls(workload: Workload, tensors: list[Any]) -> tuple[Call | None, Call | None]:
    """Forward, and backward alone."""
    if workload.declared.pytorch is None:
        return None, None
    function = partial(workload.declared.pytorch(torch, **workload.options), *tensors)
    if len(workload.sample.kernels) == 1:
        return function, None
    for tensor in tensors:
        tensor.requires_grad_()
    out = function()
    return function, partial(
        torch.autograd.grad, out, tensors, torch.randn_like(out), retain_graph=True
    )


def _rows_of(device: TorchDevice, workload: Workload) -> Iterator[Row]:
    (forward, *backward), named = _our_calls(device, workload)
    is_list = {name: workload.forward.inputs[name].is_list for name in workload.shapes()}
    tensors = [named[name] if is_list[name] else named[name][0] for name in is_list]
    their_forward, their_backward = _their_calls(workload, tensors)
    amount, unit = workload.work()
    yield Row(workload.name, forward, their_forward, amount, unit)
    if backward:
        extra = workloads.in_full(workload).work()[0] - amount
        name = f"{workload.name}, backward alone"
        yield Row(name, lambda: [launch() for launch in backward], their_backward, extra, unit)


def rows(device: TorchDevice) -> Iterator[Row]:
    for case in workloads.declared("on_gpu"):
        tiny = tuple(min(size, 8) for size in case.declared.cases.quick[0].shape)
        for dtype in ("float32", "bfloat16"):
            shape = case.shape if device.name == "cuda" else tiny
            workload = replace(case, shape=shape, dtype=dtype)
            if is_accepted(device.entry_points, workload.sample, dtype):
                # In 16 bits the rival of attention is the flash kernel, and never a slower one.
                with (
                    nullcontext() if dtype == "float32" else sdpa_kernel(SDPBackend.FLASH_ATTENTION)
                ):
                    yield from _rows_of(device, workload)


def gpu_seconds(call: Call, calls: int = 10) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # Keeps the GPU busy while the timed calls are queued.
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def report(device: TorchDevice) -> bool:
    is_gpu = device.name == "cuda"
    seconds = gpu_seconds if is_gpu else partial(timeit.timeit, number=1)

    def medians(*calls: Call) -> list[float]:
        rounds = [list(map(seconds, calls)) for _ in range(7)]
        return list(map(statistics.median, zip(*rounds)))

    source, target = torch.zeros(2, 2**28 if is_gpu else 64, device=device.name)
    bandwidth = 8 * source.numel() / medians(partial(target.copy_, source))[0]
    card = torch.cuda.get_device_name() if is_gpu else "Emulated: these times mean nothing"
    print(f"{card}. PyTorch {torch.__version__}. A device copy moves {bandwidth / 1e9:.0f} GB/s.")
    print(
        "| Workload | Ours, ms | PyTorch, ms | Speed over PyTorch | Throughput |\n"
        + "|---" * 5
        + "|"
    )
    for row in rows(device):
        ours, theirs = medians(row.ours, row.theirs) if row.theirs else (*medians(row.ours), np.nan)
        share = f"{row.amount * 1e9 / ours / bandwidth:.0%} of a copy"
        rate = share if row.unit == "GB" else f"{row.amount / ours / 1e3:.0f} TFLOP/s"
        times = f"{1000 * ours:.3f} | {1000 * theirs:.3f} | {theirs / ours:.2f}x"
        print(f"| {row.name} | {times} | {rate} |", flush=True)
    return True
