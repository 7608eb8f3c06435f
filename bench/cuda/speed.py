"""Times each kernel beside PyTorch and a device copy. An emulator gets tiny sizes, as a dry run."""

from __future__ import annotations

import math
import statistics
import timeit
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_device import TorchDevice

from mindspore_fused._probes import WORKSPACE
from mindspore_fused.benchmark import torch_worker
from mindspore_fused.benchmark.workloads import resnet50_shapes

Call = Callable[[], Any]


class Row(NamedTuple):
    name: str
    ours: Call
    theirs: Call
    moved_bytes: int = 0
    flop: float = 0


def bert_large_shapes() -> list[tuple[int, ...]]:
    def dense(outputs: int, inputs: int) -> list[tuple[int, ...]]:
        return [(outputs, inputs), (outputs,)]

    norm = [(1024,)] * 2
    layer = dense(1024, 1024) * 4 + norm + dense(4096, 1024) + dense(1024, 4096) + norm
    return [(30522, 1024), (512, 1024), (2, 1024), *norm, *layer * 24, *dense(1024, 1024)]


def list_rows(device: TorchDevice, model: str, shapes: list[tuple[int, ...]]) -> Iterator[Row]:
    w, g, v = ([torch.randn(shape, device=device.name) for shape in shapes] for _ in range(3))
    size, ones = 4 * sum(map(math.prod, shapes)), torch.ones(len(w), device=device.name)
    ours = device.prepared("EmaUpdate", [*w, *g, 0.01], [WORKSPACE])
    yield Row(f"EMA {model}", ours, partial(torch._foreach_lerp_, w, g, 0.01), 3 * size)
    settings = (0.1, 1e-4, 0.9, 0.0, 0.001, 1e-5, 1.0, 0)
    ours = device.prepared("LarsUpdate", [ones, *w, *g, *v, *settings], [WORKSPACE])
    rule = {"rate": 0.1, "weight_decay": 1e-4, "momentum": 0.9, "coefficient": 0.001}
    yield Row(f"LARS {model}", ours, partial(torch_worker.lars_update, w, g, v, **rule), 7 * size)
    outputs = [*[(shape, "float32") for shape in shapes], WORKSPACE]
    ours = device.prepared("ClipByGlobalNorm", [ones, *g, 1.0], outputs)
    yield Row(f"clip {model}", ours, partial(torch_worker.clip_by_global_norm, g), 3 * size)


def _random(device: TorchDevice, dtype: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    options = {"device": device.name, "dtype": getattr(torch, dtype), "requires_grad": True}
    return [torch.randn(shape, **options) for shape in shapes]


def _backward(function: Callable[..., Any], inputs: list[torch.Tensor], dout: torch.Tensor) -> Call:
    return partial(torch.autograd.grad, function(*inputs), inputs, dout, retain_graph=True)


def matrix_rows(device: TorchDevice, shape: tuple[int, int], dtype: str) -> Iterator[Row]:
    x, dy, w, b = _random(device, dtype, shape, shape, shape[1:], shape[1:])
    size, like_x, name = (
        x.numel() * x.element_size(),
        [(shape, dtype)],
        "{}x{} ".format(*shape) + dtype,
    )
    layer_norm = torch_worker.OPS["layer_norm"]
    ours = device.prepared("LayerNorm", [x, w, b, 1e-5], like_x)
    yield Row(f"LayerNorm {name}", ours, partial(layer_norm, x, w, b), 2 * size)
    outputs = [*like_x, *[(shape[1:], "float32")] * 2, WORKSPACE]
    ours = device.prepared("LayerNormGrad", [x, dy, None, w, 1e-5], outputs)
    yield Row(f"LayerNorm backward {name}", ours, _backward(layer_norm, [x, w, b], dy), 3 * size)
    ours = device.prepared("Gelu", [x, None, 0], like_x)
    yield Row(f"GELU {name}", ours, partial(functional.gelu, x), 2 * size)
    ours = device.prepared("GeluGrad", [x, dy, 0], like_x)
    yield Row(f"GELU backward {name}", ours, _backward(functional.gelu, [x], dy), 3 * size)


def attention_rows(device: TorchDevice, shape: tuple[int, ...], dtype: str) -> Iterator[Row]:
    *qkv, dout = _random(device, dtype, *[shape] * 4)
    for causal in (0, 1):
        name = f"{'x'.join(map(str, shape))} {dtype}{' causal' * causal}"
        flop, rest = 4 * math.prod(shape) * shape[2] / (1 + causal), [None, None, None, causal]

        def theirs(*qkv: torch.Tensor, causal: int = causal) -> torch.Tensor:
            with nullcontext() if dtype == "float32" else sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return functional.scaled_dot_product_attention(*qkv, is_causal=bool(causal))

        outputs = [(shape, dtype), ((*shape[:3], 2), "float32")]
        forward = device.prepared("AttentionBHSD", [*qkv, *rest], outputs)
        yield Row(f"attention {name}", forward, partial(theirs, *qkv), flop=flop)
        outputs = [*[(shape, dtype)] * 3, WORKSPACE]
        ours = device.prepared("AttentionGradBHSD", [*qkv, *forward(), dout, *rest], outputs)
        yield Row(f"attention backward {name}", ours, _backward(theirs, qkv, dout), flop=2.5 * flop)


def rows(device: TorchDevice) -> Iterator[Row]:
    is_gpu = device.name == "cuda"
    for model, shapes in (("ResNet-50", resnet50_shapes()), ("BERT-large", bert_large_shapes())):
        yield from list_rows(device, model, shapes if is_gpu else shapes[1:3])
    for dtype in ("float32", "bfloat16"):
        yield from matrix_rows(device, (16384, 4096) if is_gpu else (4, 64), dtype)
    for size, dtype in ((64, "bfloat16"), (128, "bfloat16"), (64, "float32")):
        yield from attention_rows(device, (4, 16, 4096, size) if is_gpu else (1, 1, 8, size), dtype)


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
        ours, theirs = medians(row.ours, row.theirs)
        share = f"{row.moved_bytes / ours / bandwidth:.0%} of a copy"
        rate = f"{row.flop / ours / 1e12:.0f} TFLOP/s" if row.flop else share
        times = f"{1000 * ours:.3f} | {1000 * theirs:.3f} | {theirs / ours:.2f}x"
        print(f"| {row.name} | {times} | {rate} |", flush=True)
    return True
