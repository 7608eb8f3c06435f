"""Cells in the style of models converted from ONNX, and cells that only look like them."""

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

WIDTH = 12


def vector(seed, shape=(WIDTH,)):
    return Parameter(Tensor(np.random.default_rng(seed).normal(size=shape), ms.float32))


class Module3(nn.Cell):
    def __init__(self, axis=-1, shared=None):
        super().__init__()
        self.reducemean_0, self.reducemean_0_axis = ops.ReduceMean(keep_dims=True), axis
        self.sub_1, self.pow_2, self.pow_2_input_weight = ops.Sub(), ops.Pow(), 2.0
        self.add_4, self.add_4_bias = ops.Add(), 9.999999960041972e-13
        self.sqrt_5, self.div_6, self.mul_7 = ops.Sqrt(), ops.Div(), ops.Mul()
        self.mul_7_w, self.add_8_bias = shared or (vector(1), vector(2))

    def construct(self, x):
        opt_reducemean_0 = self.reducemean_0(x, self.reducemean_0_axis)
        opt_sub_1 = self.sub_1(x, opt_reducemean_0)
        opt_pow_2 = self.pow_2(opt_sub_1, self.pow_2_input_weight)
        opt_add_4 = self.add_4(
            self.reducemean_0(opt_pow_2, self.reducemean_0_axis), self.add_4_bias
        )
        opt_div_6 = self.div_6(opt_sub_1, self.sqrt_5(opt_add_4))
        return self.add_4(self.mul_7(opt_div_6, self.mul_7_w), self.add_8_bias)


class Affine(nn.Cell):
    def __init__(self, shape=(WIDTH,)):
        super().__init__()
        self.bias, self.weight = vector(3, shape), vector(4, shape)  # The names are swapped.
        self.cast, self.eps = ops.Cast(), Tensor(1e-5, ms.float32)

    def moments(self, x):
        return ops.mean(ops.square(x - x.mean(-1, keep_dims=True)), -1, True)


class WithCast(Affine):
    def construct(self, hidden):
        """A docstring is no statement."""
        wide = self.cast(hidden, ms.float32)
        scale = self.bias * ops.rsqrt(self.eps + self.moments(wide))
        return (self.weight + scale * (wide - ops.mean(wide, (-1,), True))).astype(hidden.dtype)


class Bare(nn.Cell):
    def construct(self, x):
        u = x - x.mean(-1, keep_dims=True)
        return u / ((u * u).mean(-1, keep_dims=True) + 1e-6) ** 0.5


class Nested(Affine):
    def __init__(self):
        super().__init__()
        self.inner = Bare()

    def construct(self, x):
        return self.inner(x) * self.weight


class LayerNorm(nn.Cell):
    """A GELU, whatever its name says."""

    def __init__(self, root_two=1.4142135381698608):
        super().__init__()
        self.div_0, self.div_0_w, self.erf_1 = ops.Div(), root_two, ops.Erf()
        self.add_2, self.mul_3 = ops.Add(), ops.Mul()

    def construct(self, x):
        opt_add_2 = self.add_2(self.erf_1(self.div_0(x, self.div_0_w)), 1.0)
        return self.mul_3(self.mul_3(x, opt_add_2), 0.5)


class TanhForm(nn.Cell):
    def construct(self, x):
        return 0.5 * x * (1.0 + mint.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))


class InPlace(nn.Cell):
    """With a buffer for a weight, and a setting that picks the code."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", Tensor(vector(5).asnumpy()))
        self.eps, self.is_centred = 1e-5, True

    def construct(self, x):
        d = x - x.mean(-1, keep_dims=True) if self.is_centred else x * 1.0
        spread = ops.Sqrt()(ops.ReduceSum(True)(d * d, -1) / x.shape[-1] + self.eps)
        d = d * self.gain
        d /= spread
        return d


class FromMoments(Affine):
    """As TensorFlow expands it, after a variance from raw moments."""

    def construct(self, x):
        mean = x.mean(-1).expand_dims(-1)
        scale = ops.rsqrt((x**2).mean(-1, keep_dims=True) - mean**2 + self.eps) * self.weight
        return x * scale + (self.bias - mean * scale)


class WithVar(Affine):
    def construct(self, x):
        variance = x.var(-1, 0, True)
        return (x - x.mean(-1, True)) / (variance + 1e-5).sqrt() * self.weight + self.bias


class WithVarMean(Affine):
    def construct(self, x):
        variance, mean = ops.var_mean(x, -1, keepdims=True)
        return (x - mean) * ops.rsqrt(variance + 1e-5) * self.weight


class TensorConstants(nn.Cell):
    def __init__(self):
        super().__init__()
        self.half, self.two = Tensor(0.5, ms.float32), Tensor(2.0, ms.float32)

    def construct(self, x):
        half = x * self.half.astype(x.dtype)
        return half + half * ops.erf(x / ops.sqrt(self.two.astype(x.dtype)))


class Cubic(nn.Cell):
    def construct(self, x):
        return (x + ops.pow(x, 3.0) * 0.044715) * 0.7978845834732056


class FromChildren(nn.Cell):
    def __init__(self):
        super().__init__()
        self.steps = nn.SequentialCell(Cubic(), nn.Tanh())

    def construct(self, x):
        return x * 0.5 * (self.steps(x) + 1.0)


class Unbiased(Affine):
    def construct(self, x):
        variance = self.moments(x) * (100000 / 99999)
        return (x - x.mean(-1, keep_dims=True)) / ops.sqrt(variance + 1e-12)


class EpsOutside(Affine):
    def construct(self, x):
        return (x - x.mean(-1, keep_dims=True)) / (ops.sqrt(self.moments(x)) + 1e-12)


class Clamped(Affine):
    """No probe reaches this clamp."""

    def construct(self, x):
        variance = ops.clamp(self.moments(x), None, 1e30)
        return (x - x.mean(-1, keep_dims=True)) / ops.sqrt(variance + 1e-12)


class RootMeanSquare(Affine):
    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6) * self.weight


class BareRootMeanSquare(nn.Cell):
    def construct(self, x):
        return x / (x.float().pow(2).mean(-1, keep_dims=True) + 0.1).sqrt().astype(x.dtype)


class Branching(Bare):
    def construct(self, x):
        if self.training:
            return x
        return Bare.construct(self, x)


class Attention(nn.Cell):
    """With separate weights of shape (in, out)."""

    def __init__(self):
        super().__init__()
        self.matmul_0_w, self.matmul_1_w, self.matmul_2_w = (
            vector(i, (WIDTH, WIDTH)) for i in range(3)
        )

    def construct(self, x):
        heads = (x.shape[0], x.shape[1], 3, 4)
        q = ops.matmul(x, self.matmul_0_w).reshape(heads).transpose(0, 2, 1, 3)
        k = ops.matmul(x, self.matmul_1_w).reshape(heads).transpose(0, 2, 3, 1)
        v = ops.matmul(x, self.matmul_2_w).reshape(heads).transpose(0, 2, 1, 3)
        weights = ops.softmax(ops.matmul(q, k) / 2.0, -1)
        return ops.matmul(weights, v).transpose(0, 2, 1, 3).reshape(x.shape)
