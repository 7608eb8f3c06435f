"""After a model's `x += y`, nothing of ours does the damage of `tests/lasting_effects.py`.

The checks share a process of their own, because that `+=` lasts.
"""

from functools import partial

import mindspore as ms
import numpy as np

import mindspore_fused as msf
from mindspore_fused._catalog.cross_entropy import cross_entropy
from mindspore_fused._catalog.layer_norm import layer_norm
from tests.backends import BEST_CPU, FALLBACK
from tests.lasting_effects import closures_compile, compile_a_subscript, compile_plus_equals
from tests.numeric import assert_all_close, assert_close, exact, normal, tensor
from tests.ops import test_catalog_in_modes as catalog
from tests.processes import python


def check_a_closure_over_a_residual_block(route):
    x, labels = normal(np.random.default_rng(0), (4, 6)), tensor([0, 5, 2, 2], ms.int32)

    def step(x, labels):
        def loss(x):
            hidden = x * 2
            hidden += x
            return msf.ops.cross_entropy(msf.ops.layer_norm(hidden, (6,)), labels)

        return ms.value_and_grad(loss)(x)

    hidden, backward = layer_norm(3 * exact(x))
    want, of_loss = cross_entropy(hidden, exact(labels))
    with route.running("LayerNorm", "ReducedCrossEntropy"):
        assert_all_close(ms.jit(step)(x, labels), [want, 3 * backward(of_loss(1)[0])[0]])


def check_the_weights_of_unbatched_attention(route):
    cell = msf.nn.MultiheadAttention(4, 2)

    def weights(x):
        return cell(x, x, x)[1]

    with route.running("Dense"):
        assert_close(ms.jit(weights)(tensor(np.ones((2, 4)))), np.full((2, 2), 0.5))


def check_the_private_step(route):
    network = ms.nn.WithLossCell(ms.nn.Dense(3, 2, "zeros", "zeros"), ms.nn.MSELoss())
    step = msf.train.PrivateTrainOneStepCell(
        network,
        ms.nn.SGD(network.trainable_params()),
        micro_batches=2,
        noise_mech=msf.train.AdaGaussianRandom(),
        clip_mech=msf.train.AdaptiveClipping(),
    )

    def train(x, y):
        return step(x, y)

    with route.running("ClipAndAccumulate"):
        assert_close(ms.jit(train)(tensor(np.ones((4, 3))), tensor(np.full((4, 2), 3))), 9)


def check_op(workload, route):
    check = (
        catalog.test_updates if workload.forward.is_update else catalog.test_values_and_gradients
    )
    check(route, ms.jit, workload.name)


def check_all(route_name):
    route = FALLBACK if route_name == FALLBACK.name else BEST_CPU
    compile_plus_equals()
    for check in (
        check_a_closure_over_a_residual_block,
        check_the_weights_of_unbatched_attention,
        check_the_private_step,
        *[partial(check_op, workload) for workload in catalog.PLAIN],
    ):
        check(route)
        assert closures_compile(), f"after {check}"
    compile_a_subscript()  # Proves that the checks could have failed.
    assert closures_compile() != ms.__version__.startswith("2.10")


def test_after_plus_equals(route):
    python(f"from {__name__} import check_all; check_all({route.name!r})")
