"""The fused op that does the work of each of MindSpore's, by the names in its profiler."""

from __future__ import annotations

from typing import NamedTuple


class Replacement(NamedTuple):
    name: str
    condition: str | None = None  # For an op that has other uses too.


_OPS = {
    Replacement("msf.nn.Dense"): "Dense",
    Replacement("msf.nn.Dense", "in a dense layer"): "MatMul BiasAdd BiasAddGrad",
    Replacement("msf.nn.LayerNorm"): "LayerNorm LayerNormGrad",
    Replacement("msf.nn.RMSNorm", "in an RMS norm"): "Rsqrt RsqrtGrad",
    Replacement("msf.nn.GELU"): "GeLU GeLUGrad",
    Replacement("msf.ops.gelu"): "GeluExt GeluGradExt",
    Replacement("msf.ops.gelu", "in a GELU"): "Erf",
    Replacement("msf.ops.gated_activation", "in a SiLU gate"): "SiLU SiLUGrad Sigmoid SigmoidGrad",
    Replacement("msf.ops.attention", "in attention"): "BatchMatMul Softmax SoftmaxBackward",
    Replacement("msf.nn.CrossEntropyLoss"): (
        "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"
    ),
    Replacement("msf.nn.CrossEntropyLoss", "in a cross-entropy"): (
        "LogSoftmax LogSoftmaxGrad NLLLoss NLLLossGrad"
    ),
    Replacement("msf.nn.FusedOptimizer"): "Adam AdamWeightDecay ApplyMomentum SGD",
    Replacement("msf.ops.global_norm", "in the norm of a list"): "SquareSumAll",
}

REPLACEMENTS = {op: replacement for replacement, ops in _OPS.items() for op in ops.split()}
