"""The layer on PyTorch, and PyTorch's export of it on ONNX Runtime and OpenVINO."""

from __future__ import annotations

import io
import os
import sys
import warnings

import torch
from case import HEADS, HIDDEN, WIDTH, Case, Step, weights


class _AsInBert(torch.nn.TransformerEncoderLayer):
    """Without the copies that the stock layer makes to put the sequence first."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        functional, attention = torch.nn.functional, self.self_attn
        packed = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        heads = [t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in packed.split(WIDTH, -1)]
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.norm1(x + attention.out_proj(mixed))
        return self.norm2(x + self.linear2(functional.gelu(self.linear1(x))))


def _layer(is_in_one_op: bool = False) -> torch.nn.Module:
    """The stock layer has a fast path for inference, which on some processors is the slower."""
    kind = torch.nn.TransformerEncoderLayer if is_in_one_op else _AsInBert
    layer = kind(WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True)
    for parameter, values in zip(layer.parameters(), weights()):
        parameter.data = torch.from_numpy(values)
    return layer.eval()


def pytorch(case: Case, threads: int, is_narrow: bool, is_in_one_op: bool = False) -> Step:
    torch.set_num_threads(threads)
    layer, (x, dy) = _layer(is_in_one_op), map(torch.from_numpy, case.input_and_gradient())
    x.requires_grad_(case.backward)
    if is_narrow and not case.backward:  # Autocast would convert the weights at every call.
        layer, x = layer.bfloat16(), x.bfloat16()

    @torch.inference_mode(not case.backward)
    def step() -> list:
        with torch.autocast("cpu", torch.bfloat16, is_narrow and case.backward):
            out = layer(x)
        grads = torch.autograd.grad(out, [x, *layer.parameters()], dy) if case.backward else ()
        return [tensor.detach().float().numpy() for tensor in (out, *grads)]

    return step


def _exported(case: Case) -> bytes:
    file, x = io.BytesIO(), torch.from_numpy(case.input_and_gradient()[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(_layer(), (x,), file, input_names=["x"], opset_version=20, dynamo=False)
    return file.getvalue()


def onnx_runtime(case: Case, threads: int, is_narrow: bool) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_exported(case), options, ["CPUExecutionProvider"])
    inputs = {"x": case.input_and_gradient()[0]}
    return lambda: session.run(None, inputs)


def openvino(case: Case, threads: int, is_narrow: bool) -> Step:
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report to its makers.
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if is_narrow else "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = core.compile_model(core.read_model(_exported(case)), "CPU", settings)
    request, x = model.create_infer_request(), case.input_and_gradient()[0]
    return lambda: [request.infer([x], share_inputs=True, share_outputs=True)[0]]
