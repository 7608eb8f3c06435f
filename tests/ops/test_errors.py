"""Bad arguments raise an error that names them, before anything is written."""

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused.benchmark import workloads
from tests.numeric import exact, parameter, tensor


def ones(*shape, dtype=ms.float32):
    return tensor(np.ones(shape), dtype)


X, ROW, Q = ones(2, 4), ones(4), ones(1, 2, 3, 4)
INTS = ones(2, 4, dtype=ms.int32)

PURE_CALLS = [
    (TypeError, "input", lambda: ops.gelu(INTS)),
    (TypeError, "input", lambda: ops.gelu(1.0)),
    (ValueError, "approximate", lambda: ops.gelu(X, approximate="erf")),
    (TypeError, "bias", lambda: ops.bias_gelu(X, None)),
    (ValueError, "bias", lambda: ops.bias_gelu(X, ones(2))),
    (ValueError, "input", lambda: ops.bias_gelu(ones(), ROW)),
    (ValueError, "normalized_shape", lambda: ops.layer_norm(X, 2)),
    (ValueError, "normalized_shape", lambda: ops.layer_norm(X, (1, 2, 4))),
    (ValueError, "normalized_shape", lambda: ops.layer_norm(X, ())),
    (TypeError, "normalized_shape", lambda: ops.layer_norm(X, 4.0)),
    (ValueError, "weight", lambda: ops.layer_norm(X, 4, X)),
    (TypeError, "bias", lambda: ops.layer_norm(X, 4, ROW, INTS)),
    (ValueError, "eps", lambda: ops.layer_norm(X, 4, eps=-1e-5)),
    (ValueError, "residual", lambda: ops.residual_layer_norm(X, ROW)),
    (TypeError, "residual", lambda: ops.residual_layer_norm(X, INTS)),
    (ValueError, "input", lambda: ops.dense(ones(), ROW)),
    (ValueError, "weight", lambda: ops.dense(X, ones(4, 2))),
    (ValueError, "weight", lambda: ops.dense(X, Q)),
    (ValueError, "bias", lambda: ops.dense(X, X, ROW)),
    (ValueError, "activation", lambda: ops.dense(X, X, activation="tanh")),
    (ValueError, "compute_dtype", lambda: ops.dense(X, X, compute_dtype=ms.float16)),
    (ValueError, "compute_dtype", lambda: ops.attention(Q, Q, Q, compute_dtype="bfloat16")),
    (ValueError, "query", lambda: ops.attention(X, Q, Q)),
    (ValueError, "key", lambda: ops.attention(Q, ones(1, 2, 3, 5), Q)),
    (ValueError, "key has 3 heads", lambda: ops.attention(Q, ones(1, 3, 3, 4), Q)),
    (ValueError, "value", lambda: ops.attention(Q, Q, ones(1, 2, 5, 4))),
    (TypeError, "mask", lambda: ops.attention(Q, Q, Q, ones(3, 3))),
    (ValueError, "mask", lambda: ops.attention(Q, Q, Q, ones(2, 3, dtype=ms.bool_))),
    (ValueError, "bias", lambda: ops.attention(Q, Q, Q, bias=ones(1, 1, 1, 3, 3))),
    (ValueError, "causal", lambda: ops.attention(ones(1, 2, 1, 4), Q, Q, causal=True)),
    (ValueError, "causal", lambda: ops.attention(Q, Q, Q, causal="left")),
    (ValueError, "scale", lambda: ops.attention(Q, Q, Q, scale=float("nan"))),
    (ValueError, "layout", lambda: ops.attention(Q, Q, Q, layout="BSH")),
    (TypeError, "x must be a tuple or list", lambda: ops.clip_by_global_norm({"x": X})),
    (ValueError, "use_norm", lambda: ops.clip_by_global_norm([X], 1.0, 2.0)),
    (TypeError, r"x\[1\]", lambda: ops.clip_by_global_norm([X, INTS])),
    (ValueError, "clip_norm", lambda: ops.clip_by_global_norm([X], 0.0)),
]


@pytest.mark.parametrize(("error", "named", "call"), PURE_CALLS)
def test_pure_ops(route, error, named, call):
    with route.selected(), pytest.raises(error, match=named):
        call()


@pytest.mark.parametrize(
    ("workload", "name"),
    [(workload, name) for workload in workloads.QUICK for name in workload.shapes()],
    ids=lambda value: getattr(value, "op", value),
)
@pytest.mark.parametrize("bad", ["text", np.ones(3), INTS], ids=["text", "array", "ints"])
def test_every_tensor_of_the_catalog(route, workload, name, bad):
    lists = {key for key, argument in workload.forward.inputs.items() if argument.is_list}
    given = {key: [parameter(np.ones(shapes[0]))] for key, shapes in workload.shapes().items()}
    given[name] = [bad]
    tensors = {key: values if key in lists else values[0] for key, values in given.items()}
    with route.selected(), pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        getattr(ops, workload.op)(**tensors, **workload.declared.settings(workload.shape))


def lars(params, velocities, grads=(ROW, ROW), lr=0.1, **settings):
    ops.lars_update(params, grads, velocities, lr, **settings)


UPDATES = [
    (ValueError, "decay", lambda w, v: ops.ema_update(w, v, 1.5)),
    (ValueError, "decay", lambda w, v: ops.ema_update(w, v, float("nan"))),
    (ValueError, "decay", lambda w, v: ops.ema_update(w, v, ROW)),
    (ValueError, "params has 1", lambda w, v: ops.ema_update(w, v[:1], 0.5)),
    (ValueError, r"params\[1\]", lambda w, v: ops.ema_update(w, [ROW, X], 0.5)),
    (TypeError, r"params\[1\]", lambda w, v: ops.ema_update(w, [ROW, INTS[0]], 0.5)),
    (TypeError, r"shadows\[1\].*Parameter", lambda w, v: ops.ema_update([w[0], ROW], v, 0.5)),
    (TypeError, r"shadows\[1\].*Parameter", lambda w, v: ops.ema_update([w[0], w[1][:]], v, 0.5)),
    (ValueError, r"shadows\[1\].*twice", lambda w, v: ops.ema_update([w[0], w[0]], v, 0.5)),
    (ValueError, r"grads\[1\]", lambda w, v: lars(w, v, [ROW, X])),
    (ValueError, "velocities has 1", lambda w, v: lars(w, v[:1])),
    (ValueError, r"velocities\[1\].*twice", lambda w, v: lars(w, [v[0], w[1]])),
    (TypeError, r"velocities\[1\]", lambda w, v: lars(w, [v[0], ROW])),
    (ValueError, "lr", lambda w, v: lars(w, v, lr=-1.0)),
    (ValueError, "lr has 3", lambda w, v: lars(w, v, lr=[0.1] * 3)),
    (ValueError, "weight_decay has 4", lambda w, v: lars(w, v, weight_decay=ROW)),
    (ValueError, "adapt has 1", lambda w, v: lars(w, v, adapt=[True])),
    (ValueError, "loss_scale", lambda w, v: lars(w, v, loss_scale=0.0)),
    (ValueError, "epsilon", lambda w, v: lars(w, v, epsilon=-1.0)),
    (TypeError, "nesterov", lambda w, v: lars(w, v, nesterov=1)),
]


@pytest.mark.with_queues
@pytest.mark.parametrize(("error", "named", "call"), UPDATES)
def test_updates_write_nothing(route, error, named, call):
    state = [parameter(np.full(4, i)) for i in range(4)]
    with route.selected(), pytest.raises(error, match=named):
        call(state[:2], state[2:])
    assert [set(values) for values in exact(state)] == [{0}, {1}, {2}, {3}]


def test_compiled_code_raises_the_same(route, compiled):
    def misshapen(x):
        return ops.layer_norm(x, 4, x)

    def into_a_temporary(x):
        ops.ema_update((x * 2,), (x,), 0.5)

    with route.selected():
        with pytest.raises(ValueError, match="weight must have shape"):
            compiled(misshapen)(X)
        with pytest.raises(TypeError, match=r"shadows\[0\].*Parameter"):
            compiled(into_a_temporary)(X)
