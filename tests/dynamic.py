"""Runs a function and its gradients in one graph whose shapes are not known."""

import mindspore as ms


def with_dynamic_shapes(function, dy, *inputs, knows_ranks=True):
    """The result, and then the gradient of each input. A tensor of one axis keeps its shape."""

    def unknown(t):
        shape = [None] * t.ndim if knows_ranks else None
        return t if t.ndim == 1 else ms.Tensor(shape=shape, dtype=t.dtype)

    def loss(*tensors):
        return (function(*tensors[1:]) * tensors[0]).sum()

    grad = ms.ops.GradOperation(get_all=True)

    class WithGradients(ms.nn.Cell):
        def construct(self, *tensors):
            return (function(*tensors[1:]), *grad(loss)(*tensors)[1:])

    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        cell = WithGradients()
        cell.set_inputs(*map(unknown, (dy, *inputs)))
        return cell(dy, *inputs)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
