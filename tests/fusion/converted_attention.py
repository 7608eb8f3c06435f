"""Attention as converters and people spell it."""

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from tests.fusion.converted import WIDTH
from tests.numeric import normal, randomized

BATCH, LENGTH, HEADS, SIZE = 2, 5, 3, 4
X = normal(np.random.default_rng(0), (BATCH, LENGTH, WIDTH))
KEPT = Tensor([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]], ms.float32)
MASK = ((KEPT - 1) * 10000).reshape(BATCH, 1, 1, LENGTH)


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [Parameter(Tensor(rng.normal(0, 0.3, shape), ms.float32)) for shape in shapes]


class FromOnnx(nn.Cell):
    """A fixed length, and products in a child Cell under `to_float`."""

    def __init__(self):
        super().__init__()
        self.matmul_0 = nn.MatMul().to_float(ms.float16)
        self.w_0, self.w_1, self.w_2, self.w_3 = weights(*[(WIDTH, WIDTH)] * 4)
        self.b_0, self.b_1, self.b_2, self.b_3 = weights(*[WIDTH] * 4)
        self.shape_4, self.shape_5 = (-1, LENGTH, HEADS, SIZE), (-1, LENGTH, WIDTH)
        self.div_6, self.div_6_w, self.softmax_7 = ops.Div(), 2.0, nn.Softmax(axis=3)

    def product(self, a, b):
        return ops.Cast()(self.matmul_0(a, b), ms.float32)

    def heads(self, x, w, b, order):
        return ops.Transpose()(ops.Reshape()(self.product(x, w) + b, self.shape_4), order)

    def construct(self, x, x0):
        q = self.heads(x, self.w_0, self.b_0, (0, 2, 1, 3))
        k = self.heads(x, self.w_1, self.b_1, (0, 2, 3, 1))
        v = self.heads(x, self.w_2, self.b_2, (0, 2, 1, 3))
        p = self.softmax_7(ops.Add()(self.div_6(self.product(q, k), self.div_6_w), x0))
        joined = self.product(p, v).transpose(0, 2, 1, 3).reshape(self.shape_5)
        return self.product(joined, self.w_3) + self.b_3


def half(x):
    return ops.cast(x, ms.float16)


class FixedBatch(nn.Cell):
    """Its sizes are nowhere to be guessed from, and its last weight is (heads, size, out)."""

    def __init__(self):
        super().__init__()
        self.batch, self.length = 3, 4
        self.q, self.k, self.v, self.out = weights(*[(WIDTH, WIDTH)] * 3, (HEADS, SIZE, 10))

    def construct(self, hidden):
        shape = (self.batch, self.length, HEADS, SIZE)
        q, k, v = [ops.matmul(half(hidden), half(w)).view(shape) for w in (self.q, self.k, self.v)]
        scores = ops.matmul(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1)).astype(ms.float32)
        p = ops.softmax(scores / ops.Cast()(2.0, ms.float32))
        rows = ops.matmul(half(p), v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
        out = ops.matmul(rows.reshape(self.batch * self.length, -1), half(self.out).view(-1, 10))
        return out.view(self.batch, self.length, 10).astype(ms.float32)


class WithDense(nn.Cell):
    def __init__(self, dropout=0.0, out_dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
        self.drop, self.out_drop = nn.Dropout(p=dropout), nn.Dropout(p=out_dropout)
        self.heads, self.is_scaled = HEADS, True
        randomized(self, np.random.default_rng(0))

    def split(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).swapaxes(1, 2)

    def construct(self, x, mask=None):
        q, k, v = self.split(self.query(x)), self.split(self.key(x)), self.split(self.value(x))
        scores = q @ k.swapaxes(-1, -2)
        if self.is_scaled:
            scores /= math.sqrt(q.shape[-1])
        if mask is not None:
            scores = scores + mask
        joined = (self.drop(ops.softmax(scores, -1)) @ v).swapaxes(1, 2).reshape(x.shape)
        return self.out_drop(self.out(joined))


class Cross(nn.Cell):
    """(out, in) weights in a tuple, a scaled query, and a mask of ones and zeros."""

    def __init__(self):
        super().__init__()
        q, k, v = weights(*[(8, WIDTH)] * 3)
        q.name, k.name, v.name = "qkv"
        self.weights = ms.ParameterTuple([q, k, v])

    def construct(self, x, memory, kept_mask):
        q, k, v = [
            mint.matmul(t, self.weights[i].T).reshape(t.shape[0], -1, 2, 4).permute(0, 2, 1, 3)
            for i, t in enumerate((x, memory, memory))
        ]
        scores = ops.BatchMatMul(transpose_b=True)(q * 0.5, k)
        p = mint.softmax(scores + (1.0 - kept_mask[:, None, None, :]) * -10000.0, -1)
        return mint.matmul(p, v).permute(0, 2, 1, 3).reshape(x.shape[0], -1, 8)


class SequenceFirst(WithDense):
    """The batch and the heads share an axis."""

    def construct(self, x):
        q, k, v = [
            dense(x).reshape(x.shape[0], -1, SIZE).swapaxes(0, 1)
            for dense in (self.query, self.key, self.value)
        ]
        p = ops.softmax(ops.bmm(q, k.swapaxes(1, 2)) * 0.5, -1)
        return self.out(ops.bmm(p, v).swapaxes(0, 1).reshape(x.shape))


class Interleaved(WithDense):
    def split(self, x):
        return x.reshape(x.shape[0], x.shape[1], -1, self.heads).transpose(0, 3, 1, 2)


class Untransposed(WithDense):
    def split(self, x):
        return x.reshape(x.shape[0], self.heads, x.shape[1], -1)


class Windowed(WithDense):
    """No short probe meets its branch."""

    def split(self, x):
        heads = x.reshape(x.shape[0], x.shape[1], HEADS, SIZE).swapaxes(1, 2)
        return heads * 2 if x.shape[1] > 30 else heads


class ScaledByLength(WithDense):
    def construct(self, x):
        q, k, v = self.split(self.query(x)), self.split(self.key(x)), self.split(self.value(x))
        p = ops.softmax(q @ k.swapaxes(2, 3) / x.shape[1], -1)
        return (p @ v).swapaxes(1, 2).reshape(x.shape)


class OverQueries(WithDense):
    def construct(self, x):
        q, k, v = self.split(self.query(x)), self.split(self.key(x)), self.split(self.value(x))
        return (ops.softmax(q @ k.swapaxes(2, 3), 2) @ v).swapaxes(1, 2).reshape(x.shape)


class Recent(WithDense):
    """Its slices do nothing to a short input."""

    def attend(self, x, memory):
        q, k, v = (
            self.split(self.query(x)),
            self.split(self.key(memory)),
            self.split(self.value(memory)),
        )
        return (ops.softmax(q @ k.swapaxes(2, 3), -1) @ v).swapaxes(1, 2).reshape(x.shape)

    def construct(self, x):
        return self.attend(x, x[:, -32:])


class AsLongAsTheQueries(Recent):
    def construct(self, x, memory):
        return self.attend(x, memory[:, : x.shape[1]])
