"""A fault of MindSpore 2.10 through which one compilation breaks later ones.

A compiled `+=` on a tensor marks the compiler's `+` as having side effects, until the process ends.
Any compiled subscript of a tensor by a number or a slice then hands the mark on to `getitem`. From
then on, gradients of closures fail to compile.

The functions are local because MindSpore reuses the graph of one that it has seen.
"""

import mindspore as ms

from tests.numeric import tensor


def compile_plus_equals():
    def doubled(x):
        y = x * 1
        y += x
        return y

    ms.jit(doubled)(tensor([1]))


def compile_a_subscript():
    def first(x):
        return x[0]

    ms.jit(first)(tensor([1]))


def closures_compile():
    def gradient(x, y):
        def loss(x):
            largest = ms.ops.broadcast_to(x.max(1, True), x.shape)
            return (ms.ops.broadcast_to(y, x.shape) * x + largest).sum()

        return ms.grad(loss)(x)

    try:
        with ms._no_grad():  # An eager gradient that raised leaves differentiation on.
            ms.jit(gradient)(tensor([[1, 2]]), tensor([[3]])).asnumpy()
    except TypeError as error:
        if "number of provided arguments" not in str(error):
            raise
        return False
    return True
