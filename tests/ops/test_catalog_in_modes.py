"""The values and gradients of every op of the catalog, in every mode.

The gradients' oracle is a difference quotient of the float64 meaning. So it also serves an op whose
gradient is in pure ops, and has no meaning of its own.
"""

from dataclasses import replace
from functools import cache

import mindspore as ms
import numpy as np
import pytest

from mindspore_fused import ops
from mindspore_fused._catalog import OPS
from mindspore_fused.benchmark import workloads
from mindspore_fused.benchmark.mindspore_sides import _arranged
from tests.numeric import ARITHMETIC, ROUNDING, assert_all_close, exact, parameter, tensor
from tests.turns import jit_or_graph

STEP = 1e-6
# The meaning does not round as `compute_dtype` does. The ops' own tests hold them to that rounding.
ARITHMETIC_IN = {"float32": ARITHMETIC, "bfloat16": 4 * ROUNDING[ms.bfloat16]}


def _shrunk(workload):
    *leading, width = (min(size, 5) for size in workload.shape)
    return replace(
        workload, shape=(*leading, width - width % workload.declared.cases.width_multiple)
    )


_small = list(map(_shrunk, workloads.declared("checks")))
WORKLOADS = {w.name: w for w in _small}
PLAIN = [next(w for w in _small if w.op == op) for op in OPS]  # Each op's first.


def each(chosen, is_update=False):
    names = [w.name for w in chosen if w.forward.is_update == is_update]
    return pytest.mark.parametrize("name", names)


def flat(values):
    return [v for value in values for v in (value if isinstance(value, list) else [value])]


def difference_quotients(function, array):
    """The gradient of `function()`, which reads `array`."""
    gradient = np.zeros_like(array)
    for at, value in np.ndenumerate(array.copy()):
        array[at] = value + STEP
        above = function()
        array[at] = value - STEP
        gradient[at] = (above - function()) / (2 * STEP)
        array[at] = value
    return gradient


@cache
def oracle(name):
    """The inputs, the results, a gradient for each result, and the gradients of the inputs."""
    workload, rng = WORKLOADS[name], np.random.default_rng(1)
    inputs = [np.array(v, np.float64) for v in flat(workload.inputs(0))]
    arguments = [inputs] if workload.forward.has_lists else inputs
    results = workload.expected(arguments, calls=1)
    douts = [exact(tensor(rng.normal(size=np.shape(result)))) for result in results]

    def loss():
        return sum(map(np.vdot, workload.expected(arguments, calls=1), douts))

    return inputs, results, douts, [difference_quotients(loss, array) for array in inputs]


def as_function(workload, count):
    """From the tensors to a tuple of the first `count` results, which are those with a meaning."""
    op, takes_list = _arranged(workload, getattr(ops, workload.op)), workload.forward.has_lists

    def function(*tensors):
        result = op(tensors) if takes_list else op(*tensors)
        return result[:count] if isinstance(result, tuple) else (result,)

    return function


@jit_or_graph
@each(WORKLOADS.values())
def test_values_and_gradients(route, compiled, name):
    workload = WORKLOADS[name]
    inputs, results, douts, want = oracle(name)
    function, sens = as_function(workload, len(results)), tuple(map(tensor, douts))
    grad = ms.ops.GradOperation(get_all=True, sens_param=True)

    def both(*tensors):
        return function(*tensors) + grad(function)(*tensors, sens)

    with route.running(*[kernel.name for kernel in workloads.in_full(workload).kernels]):
        got = compiled(both)(*map(tensor, inputs))
        assert_all_close(got, [*results, *want], arithmetic=ARITHMETIC_IN[workload.precision])


@each(PLAIN)
def test_eager_gradient_of_a_jitted_function(route, name):
    workload = WORKLOADS[name]
    inputs, results, douts, want = oracle(name)
    grad = ms.ops.GradOperation(get_all=True, sens_param=True)
    jitted = ms.jit(as_function(workload, len(results)))
    with route.running(*[kernel.name for kernel in workloads.in_full(workload).kernels]):
        assert_all_close(grad(jitted)(*map(tensor, inputs), tuple(map(tensor, douts))), want)


@each(PLAIN, is_update=True)
def test_updates(route, compiled, name):
    workload = WORKLOADS[name]
    inputs, op = workload.inputs(0), _arranged(workload, getattr(ops, workload.op))
    lists = tuple(tuple(map(parameter, values)) for values in inputs)

    def twice(x):
        op(*lists)
        op(*lists)
        return x

    with route.running(workload.forward.name):
        compiled(twice)(tensor(0)).asnumpy()
        assert_all_close(lists[0], workload.expected(inputs, calls=2))
