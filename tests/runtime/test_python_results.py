"""Compiled code that calls a kernel may return what MindSpore builds in Python."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import mindspore_fused as msf
from mindspore_fused._catalog import SIGNATURES
from tests import reference
from tests.backends import BEST_CPU
from tests.numeric import assert_all_close, assert_close, exact, normal, parameter, tensor
from tests.ops.test_modes import block_and_gradients, check_block, running_block

X = normal(np.random.default_rng(0), (3, 8))

in_graphs = pytest.mark.parametrize("compiled", ["jit", "graph"], indirect=True)


@in_graphs
def test_fused_model_returns_a_dict_a_none_and_a_dtype(compiled):
    model = nn.SequentialCell(nn.LayerNorm((8,), epsilon=0.1), nn.GELU())
    msf.fuse(model)

    def outputs(x):
        return {"hidden": model(x)}, None, x.dtype

    want = reference.gelu(reference.layer_norm(exact(X), eps=0.1)[0], None, "tanh")[0]
    with BEST_CPU.running("LayerNorm", "Gelu"):
        found, nothing, dtype = compiled(outputs)(X)
        assert_close(found["hidden"], want)
    assert (nothing, dtype) == (None, ms.float32)


@in_graphs
def test_gradients_in_a_dict(compiled):
    def in_dict(x, weight, bias, score_bias, dy):
        return {"results": block_and_gradients(x, weight, bias, score_bias, dy), "cache": None}

    with running_block(BEST_CPU):
        check_block(lambda *args: compiled(in_dict)(*args)["results"], 2, 5, ms.float16)


@in_graphs
def test_ops_on_lists(compiled):
    shadows = parameter(np.zeros(X.shape)), parameter(0)

    # Both clips get the same dtypes, so only the lengths of their lists tell them apart.
    def step(x, half, limit):
        msf.ops.ema_update(shadows, (x, limit), 0.5)
        two = msf.ops.clip_by_global_norm((x, half), limit)
        return (*two, *msf.ops.clip_by_global_norm((x, half, x), 2.0)), None

    half = X.astype(ms.float16)
    want = [
        t for x in ((X, half), (X, half, X)) for t in reference.clip_by_global_norm(exact(x), 2)
    ]
    with BEST_CPU.running("EmaUpdate", "ClipByGlobalNorm"):
        clipped, _ = compiled(step)(X, half, tensor(2))
        assert_all_close(clipped, want)
    assert [t.dtype for t in clipped] == [t.dtype for t in (X, half, X, half, X)]
    assert_all_close(shadows, [exact(X) / 2, 1])


@in_graphs
def test_0d_results_stay_tensors(compiled):
    def gelu(x):
        return msf.ops.gelu(x)

    def results(x, one):
        clipped = msf.ops.clip_by_global_norm((x, one))
        return gelu(one), ms.grad(gelu)(one), clipped[1], msf.ops.global_norm((x,))

    y, backward = reference.gelu(np.ones(()))
    squares = (exact(X) ** 2).sum()
    want = y, backward(np.ones(()))[0], (squares + 1) ** -0.5, squares**0.5
    with BEST_CPU.running("Gelu", "GeluGrad", "ClipByGlobalNorm", "GlobalNorm"):
        assert_all_close(compiled(results)(X, tensor(1)), want)


def test_inputs_that_give_an_output_its_dtype_come_before_any_none_or_number():
    """MindSpore leaves those out of what it shows InferType, which would shift the places."""
    for signature in SIGNATURES.values():
        last = max([m for m in signature.output_models(2) if isinstance(m, int)], default=-1)
        for _, argument, _ in signature.flat_inputs(2)[: last + 1]:
            is_number = argument.role == "setting" and not argument.dims
            assert not is_number, signature.name
            assert not argument.is_optional, signature.name
