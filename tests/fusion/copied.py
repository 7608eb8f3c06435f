"""Small models around the cells that MindSpore projects copy from each other.

Each is written from its paper's formula, in the style of the model zoo.
"""

import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.ops import operations as P

WIDTH = 8


class RerankHead(nn.Cell):
    """As a converter writes it: an attribute for each op, and Parameters without names."""

    def __init__(self):
        super().__init__()
        self.dense_0, self.relu_1 = nn.Dense(WIDTH, 12), nn.ReLU()
        self.mean_2, self.sub_3, self.pow_4 = P.ReduceMean(keep_dims=True), P.Sub(), P.Pow()
        self.sqrt_5, self.div_6 = P.Sqrt(), P.Div()
        self.exponent, self.epsilon = 2.0, 1e-12
        self.gain = Parameter(Tensor(np.ones(12, np.float32)), name=None)
        self.offset = Parameter(Tensor(np.zeros(12, np.float32)), name=None)
        self.dense_7 = nn.Dense(12, 2)

    def construct(self, embedding):
        hidden = self.relu_1(self.dense_0(embedding))
        centred = self.sub_3(hidden, self.mean_2(hidden, -1))
        variance = self.mean_2(self.pow_4(centred, self.exponent), -1)
        normal = self.div_6(centred, self.sqrt_5(variance + self.epsilon))
        return self.dense_7(normal * self.gain + self.offset)


class SupConLoss(nn.Cell):
    """Khosla et al. 2020, equation 2, of features (samples, views, width)."""

    def __init__(self, temperature=0.5, as_constant=ops.stop_gradient):
        super().__init__()
        self.temperature, self.as_constant = temperature, as_constant
        self.normalize, self.similarity = P.L2Normalize(axis=2), P.MatMul(transpose_b=True)
        self.row_max, self.row_sum = P.ReduceMax(keep_dims=True), P.ReduceSum(keep_dims=True)
        self.exp, self.log = P.Exp(), P.Log()

    def construct(self, features, labels):
        samples, views, _ = features.shape
        z = ops.concat(ops.unstack(self.normalize(features), 1))
        others = 1 - ops.eye(samples * views, samples * views, ms.float32)
        is_same = ops.equal(labels.reshape(-1, 1), labels.reshape(1, -1))
        positives = ops.tile(is_same.astype(ms.float32), (views, views)) * others
        logits = self.similarity(z, z) / self.temperature
        logits = logits - self.as_constant(self.row_max(logits, 1))
        log_p = logits - self.log(self.row_sum(self.exp(logits) * others, 1))
        return -(self.row_sum(positives * log_p, 1) / self.row_sum(positives, 1)).mean()


class Contrastive(nn.Cell):
    def __init__(self):
        super().__init__()
        self.head = nn.SequentialCell(nn.Dense(WIDTH, 12), nn.ReLU(), nn.Dense(12, 4))
        self.loss = SupConLoss()

    def construct(self, views, labels):
        return self.loss(self.head(views), labels)


class Ternary(nn.Cell):
    """Li and Liu 2016. Its `bprop` passes the gradient straight through."""

    def __init__(self):
        super().__init__()
        self.abs, self.sum = P.Abs(), P.ReduceSum()

    def construct(self, weight):
        size = self.abs(weight)
        kept = (size > 0.7 * self.sum(size) / weight.size).astype(ms.float32)
        return ops.sign(weight) * kept * (self.sum(size * kept) / self.sum(kept))

    def bprop(self, weight, out, dout):
        return (dout,)


class MinMax(nn.Cell):
    """Evenly spaced levels. The rounding error is added as a constant."""

    def __init__(self, bits=8):
        super().__init__()
        self.steps, self.round = 2**bits - 1, P.Round()

    def construct(self, weight):
        low = weight.min()
        step = (weight.max() - low) / self.steps
        return weight + ops.stop_gradient(self.round((weight - low) / step) * step + low - weight)


class QuantDense(nn.Dense):
    def __init__(self, inputs, outputs, quantiser):
        super().__init__(inputs, outputs)
        self.quantiser = quantiser

    def construct(self, x):
        return self.bias_add(self.matmul(x, self.quantiser(self.weight)), self.bias)


class Quantised(nn.Cell):
    def __init__(self):
        super().__init__()
        self.two_bits, self.eight_bits = (
            QuantDense(WIDTH, 12, Ternary()),
            QuantDense(12, 6, MinMax()),
        )
        self.norm, self.classifier = nn.LayerNorm((12,)), nn.Dense(6, 2)

    def construct(self, x):
        return self.classifier(self.eight_bits(self.norm(self.two_bits(x))))


class MeanShift(nn.Cell):
    """EDSR's (Lim et al. 2017): `(x + sign * mean) / std` as a convolution."""

    def __init__(self, sign):
        super().__init__()
        mean, std = Tensor([0.45, 0.44, 0.4], ms.float32), Tensor([0.5, 1, 2], ms.float32)
        self.weight = ops.eye(3, 3, ms.float32).view(3, 3, 1, 1) / std.view(3, 1, 1, 1)
        self.bias = sign * mean / std
        self.conv, self.bias_add = P.Conv2D(3, 1), P.BiasAdd()

    def construct(self, image):
        return self.bias_add(self.conv(image, self.weight), self.bias)


class MeanShiftConv(nn.Conv2d):
    """The same, with Tensors assigned to a convolution's Parameters."""

    def __init__(self, sign):
        super().__init__(3, 3, 1, has_bias=True)
        plain = MeanShift(sign)
        self.weight, self.bias = plain.weight, plain.bias
        self.weight.requires_grad = self.bias.requires_grad = False


class SuperResolution(nn.Cell):
    def __init__(self):
        super().__init__()
        self.sub_mean, self.add_mean = MeanShift(-1), MeanShiftConv(1)
        self.body = nn.SequentialCell(
            nn.Conv2d(3, 4, 3, has_bias=True), nn.GELU(), nn.Conv2d(4, 3, 3, has_bias=True)
        )

    def construct(self, image):
        centred = self.sub_mean(image)
        return self.add_mean(centred + self.body(centred))


class SequenceWise(nn.Cell):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def construct(self, x):
        frames, batch, _ = x.shape
        return self.module(x.reshape(frames * batch, -1)).reshape(frames, batch, -1)


class DeepSpeech(nn.Cell):
    """Amodei et al. 2016, of spectrograms (batch, 1, 6, frames). The directions are summed."""

    def __init__(self):
        super().__init__()
        self.conv, self.conv_norm = nn.Conv2d(1, 2, 3, (2, 1)), nn.BatchNorm2d(2)
        self.rnn = nn.LSTM(6, 4, bidirectional=True)
        self.fc = SequenceWise(nn.SequentialCell(nn.BatchNorm1d(4), nn.Dense(4, 5, has_bias=False)))

    def construct(self, spectrogram):
        x = ops.tanh(self.conv_norm(self.conv(spectrogram)))
        batch, _, _, frames = x.shape
        x, _ = self.rnn(x.reshape(batch, -1, frames).transpose(2, 0, 1))
        return self.fc(x.reshape(frames, batch, 2, -1).sum(2))


class MaskedSoftmax(nn.Cell):
    def __init__(self):
        super().__init__()
        self.softmax = P.Softmax()

    def construct(self, scores, mask):
        return self.softmax(ops.select(mask, scores, ops.ones_like(scores) * -5e4))


class NeighbourAttention(nn.Cell):
    """Each atom attends to its neighbours, whose weights fade with their distance (MolCT, Zhang
    et al. 2020). The scores are (molecules, atoms, heads, 1, neighbours)."""

    def __init__(self, heads=2):
        super().__init__()
        self.split, self.scale = (heads, WIDTH // heads), 1 / math.sqrt(WIDTH // heads)
        self.scores, self.mix = P.BatchMatMul(transpose_b=True), P.BatchMatMul()
        self.softmax, self.output = MaskedSoftmax(), nn.Dense(WIDTH, WIDTH, has_bias=False)

    def by_head(self, x):
        return x.reshape(x.shape[:-1] + self.split).transpose(0, 1, 3, 2, 4)

    def construct(self, query, key, value, cutoff):
        scores = self.scores(self.by_head(query), self.by_head(key)) * self.scale
        fade = cutoff.expand_dims(-2).expand_dims(-2)
        weights = self.softmax(scores, (fade > 0).broadcast_to(scores.shape)) * fade
        context = self.mix(weights, self.by_head(value)).transpose(0, 1, 3, 2, 4)
        return self.output(context.reshape(query.shape))


class Molecular(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((WIDTH,), -1, -1)
        self.to_query, self.to_key, self.to_value = (
            nn.Dense(WIDTH, WIDTH, has_bias=False) for _ in range(3)
        )
        self.attention = NeighbourAttention()

    def construct(self, atoms, neighbours, cutoff):
        query, around = self.to_query(self.norm(atoms).expand_dims(-2)), self.norm(neighbours)
        context = self.attention(query, self.to_key(around), self.to_value(around), cutoff)
        return atoms + context.squeeze(-2)
