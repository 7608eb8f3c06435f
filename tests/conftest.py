import gc

import hypothesis
import mindspore as ms
import pytest

from tests.backends import ASCEND, BACKENDS, BEST_CPU, CPUS, FALLBACK, Target
from tests.lasting_effects import closures_compile, compile_a_subscript
from tests.queues import runs_without_queues, turn_off_queues
from tests.turns import out_of_turn

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    explanation = "leave out the tests of emulators, and of all but the best CPU backend"
    parser.addoption("--one-cpu-backend", action="store_true", help=explanation)
    parser.addoption("--all-turns", action="store_true", help="ignore the in_turns marks")


def pytest_configure(config):
    for marker in (
        "in_turns(name, *values): each case runs with one of these values of a parameter",
        "with_queues: needs MindSpore's eager queues on every backend",
        "without_queues: runs many eager ops, and is not about when they run",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    def is_on_another_backend(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return any(isinstance(v, Target) and v not in (FALLBACK, BEST_CPU) for v in values)

    left_out = set() if config.getoption("--all-turns") else out_of_turn(items)
    if config.getoption("--one-cpu-backend"):
        left_out.update(filter(is_on_another_backend, items))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
    yield  # pytest applies -k and -m, and orders the tests by their fixtures.
    items.sort(key=runs_without_queues)


@pytest.fixture(autouse=True)
def queues(request):
    if runs_without_queues(request.node):
        turn_off_queues()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """MindSpore collects garbage at every compilation. This spares it what is already there."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_silent_fallback(request, monkeypatch):
    """In these suites a call raises rather than falls back, unless its test asks otherwise."""
    if request.path.parent.name in ("ops", "nn", "fusion", "train"):
        monkeypatch.setenv("MINDSPORE_FUSED_BACKEND", "native")


@pytest.fixture(scope="session")
def unspoiled_compiler():
    """Otherwise only some later test would fail, and only if it ran in the same process."""
    yield
    compile_a_subscript()
    assert closures_compile(), "some test compiled `+=` on a tensor: see tests/lasting_effects.py"


@pytest.fixture(autouse=True)
def leaves_no_lasting_effects(request):
    """Slow tests are exempt, because they run other people's models."""
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("unspoiled_compiler")


def _fixture_over(targets):
    return pytest.fixture(scope="session", params=targets, ids=lambda target: target.name)


@_fixture_over(BACKENDS)
def backend(request):
    return request.param


@_fixture_over([target for target in BACKENDS if target.is_native])
def native_backend(request):
    return request.param


@_fixture_over(CPUS)
def cpu_backend(request):
    return request.param


@_fixture_over([FALLBACK, *CPUS])
def cpu_route(request):
    """For an op that only CPUs have a kernel for."""
    return request.param


@_fixture_over([FALLBACK, BEST_CPU])
def route(request):
    """Kernel or fallback, for what lies above the kernels and is the same for every backend."""
    return request.param


@_fixture_over([FALLBACK, BEST_CPU, ASCEND])
def binding(request):
    """Each way in which an op reaches MindSpore: pure ops, `ops.Custom`, and the Ascend glue."""
    return request.param


@pytest.fixture(params=["pynative", "jit", "graph"])
def compiled(request):
    """Turns a function into one that runs in each of MindSpore's modes."""

    def in_cell(function):
        class Caller(ms.nn.Cell):
            def construct(self, *args):
                return function(*args)

        return Caller()

    ms.set_context(mode=ms.GRAPH_MODE if request.param == "graph" else ms.PYNATIVE_MODE)
    yield {"pynative": lambda function: function, "jit": ms.jit, "graph": in_cell}[request.param]
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture(params=[ms.PYNATIVE_MODE, ms.GRAPH_MODE], ids=["pynative", "graph"])
def mode(request):
    ms.set_context(mode=request.param)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)
