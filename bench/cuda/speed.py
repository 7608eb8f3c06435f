"""Times each kernel beside PyTorch and a device copy. An emulator gets tiny sizes, as a dry run."""

from __future__ import annotations

import statistics
import time
import timeit
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_device import TorchDevice

from mindspore_fused._catalog import SAMPLES, step
from mindspore_fused._catalog._op import Size, list_shapes, passes_over_memory
from mindspore_fused._catalog._sample import Sample
from mindspore_fused._catalog.attention import KERNELS
from mindspore_fused._catalog.global_norm import GLOBAL_NORM
from mindspore_fused._catalog.noise import ADD_NOISE
from mindspore_fused._probes import is_accepted, output_specs
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.workloads import Workload

Call = Callable[[], Any]

SPINS_PER_SECOND = 4e9  # Twice a GPU's clock, to be safe.
LONGEST_QUEUEING = 0.02  # In seconds. A first call may take far longer, to compile.
ATTENTION_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class AttentionWith(Workload):
    """A mask on each sequence's keys, or a bias for each head, which may get a gradient."""

    extra: str = "mask"  # Or "bias", or "learned bias".

    @property
    def name(self) -> str:
        return f"{super().name} with {self.extra}"

    @property
    def sample(self) -> Sample:
        (batch, heads, length, _), plain = self.shape, super().sample
        if self.extra == "mask":
            return plain.but(mask=True, mask_shape=(batch, 1, 1, length))
        kernels = KERNELS["BHSD"] if self.extra == "learned bias" else plain.kernels
        return plain.but(*kernels, bias=True, bias_shape=(1, heads, length, length))


class Row(NamedTuple):
    name: str
    ours: Call
    theirs: dict[str, Call]  # By the name of PyTorch's kernel, where it has several.
    amount: float
    unit: str  # "GB" or "GFLOP".


def _our_calls(
    device: TorchDevice, sample: Sample, dtype: str
) -> tuple[list[Call], dict[str, Any]]:
    """A launch for each of the sample's kernels, and their arguments by name."""
    rng = np.random.default_rng(0)
    named: dict[str, list[Any]] = {}
    launches: list[Call] = []

    def new(slot: Any, spec: Any) -> Any:
        if spec and slot.argument.role == "tensor" and "float" in spec.dtype:
            values = torch.randn(spec.shape, dtype=getattr(torch, spec.dtype), device=device.name)
            return values.abs() if slot.name == "moments2" else values
        value = sample.value(slot, spec, rng)
        return device.put(value, spec.dtype) if isinstance(value, np.ndarray) else value

    for kernel in sample.kernels:
        slots = kernel.flat_inputs(sample.length)
        for slot in [slot for slot in slots if slot.name not in named]:
            value = new(slot, sample.spec(kernel, slot, dtype))
            named.setdefault(slot.name, []).append(value)
        inputs = [named[slot.name][slot.member] for slot in slots]
        launch, outputs = device.prepared(kernel, inputs, output_specs(sample, kernel, dtype))
        launch()  # A backward kernel reads what the forward one saved.
        launches.append(launch)
        named |= {name: [output] for name, output in zip(kernel.outputs, outputs)}
    return launches, named


def _their_calls(workload: Workload, named: dict[str, Any]) -> list[Call]:
    """Forward, and any backward alone."""
    if workload.declared.pytorch is None:
        return []
    inputs, rival = workload.forward.inputs, workload.declared.pytorch(torch, **workload.options)
    tensors = [named[n] if inputs[n].is_list else named[n][0] for n in workload.shapes()]
    if isinstance(workload, AttentionWith):
        # PyTorch's mask is true where a key is seen.
        added = ~named["mask"][0] if workload.extra == "mask" else tensors.pop()
        function = partial(rival, *tensors, attn_mask=added)
        tensors += [added] * (workload.extra == "learned bias")
    else:
        function = partial(rival, *tensors)
    if len(workload.sample.kernels) == 1:
        return [function]
    for tensor in tensors:
        tensor.requires_grad_()
    out = function()
    dout = torch.randn_like(out)
    return [function, partial(torch.autograd.grad, out, tensors, dout, retain_graph=True)]


def _under(kernel: SDPBackend, call: Call) -> Any:
    with sdpa_kernel(kernel):
        return call()


def _rivals(workload: Workload, named: dict[str, Any]) -> dict[str, list[Call]]:
    """For attention, each of PyTorch's kernels that takes the call."""
    calls = partial(_their_calls, workload, named)
    if workload.op != "attention":
        return {"": calls()}
    found = {}
    # In 16 bits its plain products and softmax would run in float32 too.
    unfused = {"unfused": SDPBackend.MATH} if workload.dtype == "float32" else {}
    for name, kernel in (ATTENTION_KERNELS | unfused).items():
        # PyTorch warns and raises if it does not.
        with suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found[name] = [partial(_under, kernel, call) for call in _under(kernel, calls)]
    return found


def _rows_of(device: TorchDevice, workload: Workload) -> Iterator[Row]:
    (forward, *backward), named = _our_calls(device, workload.sample, workload.dtype)
    rivals = _rivals(workload, named)
    their_forward, their_backward = (
        {name: calls[i] for name, calls in rivals.items() if i < len(calls)} for i in range(2)
    )
    amount, unit = workload.work()
    yield Row(workload.name, forward, their_forward, amount, unit)
    if backward and len(workload.shape) != 5:  # Nobody trains on a decoding step.
        extra = workloads.in_full(workload).work()[0] - amount
        name = f"{workload.name}, backward alone"
        yield Row(name, lambda: [launch() for launch in backward], their_backward, extra, unit)


def step_row(device: TorchDevice, size: Size, is_whole: bool) -> Row:
    """The kernels of FusedOptimizer, without MindSpore's few scalar ops between them."""
    shapes = list_shapes(size if device.name == "cuda" else (3, 8))
    kernel = step.ADAM.with_ema if is_whole else step.ADAM.plain
    (update,), named = _our_calls(device, step.adamw(kernel, shapes), "float32")
    launches = [update]
    if is_whole:
        outputs = output_specs(Sample(GLOBAL_NORM, shapes=shapes), GLOBAL_NORM, "float32")
        launches.insert(
            0, device.prepared(GLOBAL_NORM, named["count"] + named["grads"], outputs)[0]
        )
    theirs = step.pytorch_step(torch, named["params"], named["grads"], named.get("shadows"))
    moved, _ = passes_over_memory(10 if is_whole else 7)(shapes, 4, False)
    name = step.timed_name(size, is_whole)
    return Row(name, lambda: [launch() for launch in launches], {"": theirs}, moved, "GB")


def noise_row(device: TorchDevice) -> Row:
    shapes = list_shapes("resnet50" if device.name == "cuda" else (3, 8))
    sample = Sample(ADD_NOISE, shapes=shapes, deviation=1.5, scale=0.25)
    (ours,), named = _our_calls(device, sample, "float32")
    sums = named["sums"]

    def theirs() -> None:
        torch._foreach_add_(sums, list(map(torch.randn_like, sums)), alpha=1.5)
        torch._foreach_mul_(sums, 0.25)

    moved, _ = passes_over_memory(2)(shapes, 4, False)
    return Row("noise resnet50", ours, {"": theirs}, moved, "GB")


def _workloads() -> Iterator[Workload]:
    """The catalog's, then the shapes of BERT and ViT, at which fixed costs show."""
    for workload in workloads.declared("on_gpu"):
        yield workload
        if len(workload.shape) == 2 and not workload.forward.has_lists:
            yield replace(workload, shape=(65536, 768))
    for batch, length in ((128, 128), (64, 197), (32, 512)):
        yield Workload("attention", (batch, 12, length, 64))
    for batch, keys in ((1, 4096), (16, 4096), (1, 32768)):
        yield Workload("attention", (batch, 32, 1, keys, 128))
    yield Workload("attention", (16, 32, 1, 4096, 128), key_heads=8)
    for extra in ("mask", "bias", "learned bias"):
        for batch, length in ((32, 512), (4, 2048)):
            yield AttentionWith("attention", (batch, 12, length, 64), extra=extra)


def cases(device: TorchDevice, ops: Sequence[str], dtypes: Sequence[str]) -> list[Workload]:
    kernels = {kernel for op in ops for sample in SAMPLES[op].variants for kernel in sample.kernels}
    # The two 16-bit types run the same code, so one stands for both.
    dtypes = [dtype for dtype in dtypes if dtype != "float16" or "bfloat16" not in dtypes]
    found = {}
    for case in _workloads():
        tiny = tuple(min(size, 8) for size in case.declared.cases.quick[0].shape)
        for dtype in dtypes:
            workload = replace(case, dtype=dtype)
            if device.name != "cuda":
                workload = replace(workload, shape=tiny, key_heads=case.key_heads and 2)
            sample = workload.sample
            if workload.forward in kernels and is_accepted(device.entry_points, sample, dtype):
                found[workload.name] = workload
    return list(found.values())


def gpu_seconds(call: Call, calls: int = 10) -> float:
    """The GPU's own time. It spins while the calls are queued, and so waits for no Python."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before = time.perf_counter()
    call()
    to_queue = min(calls * (time.perf_counter() - before), LONGEST_QUEUEING)
    torch.cuda._sleep(int(SPINS_PER_SECOND * to_queue))
    call()  # Brings the clocks and caches to the state in which the next ones find them.
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


class Table:
    """Prints its heading at once, and the rows of a workload as they are measured."""

    def __init__(self, device: TorchDevice) -> None:
        is_gpu = device.name == "cuda"
        self._device = device
        self._seconds = gpu_seconds if is_gpu else partial(timeit.timeit, number=1)
        source, target = torch.zeros(2, 2**28 if is_gpu else 64, device=device.name)
        self._bandwidth = 8 * source.numel() / self._medians(partial(target.copy_, source))[0]
        card = torch.cuda.get_device_name() if is_gpu else "Emulated: these times mean nothing"
        copy = f"A device copy moves {self._bandwidth / 1e9:.0f} GB/s"
        print(f"{card}. PyTorch {torch.__version__}. {copy}.")
        print("| Workload | Ours, ms | PyTorch, ms | Speed over the fastest | Throughput |")
        print("|---" * 5 + "|")

    def _medians(self, *calls: Call) -> list[float]:
        rounds = [list(map(self._seconds, calls)) for _ in range(7)]
        return list(map(statistics.median, zip(*rounds)))

    def add(self, workload: Workload) -> None:
        for row in _rows_of(self._device, workload):
            self._print(row)

    def add_step(self, size: Size, is_whole: bool) -> None:
        self._print(step_row(self._device, size, is_whole))

    def add_noise(self) -> None:
        self._print(noise_row(self._device))

    def _print(self, row: Row) -> None:
        ours, *theirs = self._medians(row.ours, *row.theirs.values())
        rivals = ", ".join(f"{1000 * t:.3f} {name}".strip() for name, t in zip(row.theirs, theirs))
        share = f"{row.amount * 1e9 / ours / self._bandwidth:.0%} of a copy"
        rate = share if row.unit == "GB" else f"{row.amount / ours / 1e3:.0f} TFLOP/s"
        times = f"{1000 * ours:.3f} | {rivals} | {min(theirs, default=np.nan) / ours:.2f}x"
        print(f"| {row.name} | {times} | {rate} |", flush=True)
