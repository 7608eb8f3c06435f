"""A function of `mindspore_fused.ops`, as `check`, the benchmarks and the generic tests call it."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Callable, NamedTuple, Union

from mindspore_fused._catalog._models import MODELS
from mindspore_fused._catalog._sample import Sample
from mindspore_fused._catalog._signature import Shape

# For an op on lists: (tensors, values in each), a name in MODELS, or () for ResNet-50.
Size = Union[Shape, str]
Options = Mapping[str, Any]
Work = tuple[float, str]  # An amount, of "GB" or "GFLOP".


class Case(NamedTuple):
    """`options` are keyword arguments of the op. None for a tensor leaves it out."""

    shape: Size
    options: Options = MappingProxyType({})


@dataclass(frozen=True)
class Cases:
    ranks: Container[int]  # Of the shapes that `bench --shapes` may give.
    standard: Sequence[Case]
    quick: Sequence[Case]
    on_gpu: Sequence[Case]
    checks: Sequence[Case]  # Small and ragged. Together they set every argument that has a default.
    axes: str = "up to 8 axes, such as ROWSxCOLUMNS"  # How `bench --shapes` reads a shape.
    width_multiple: int = 1  # Of the last axis.


def list_shapes(size: Size) -> list[Shape]:
    if size and not isinstance(size, str):
        return [size[1:]] * size[0]
    return MODELS[str(size or "resnet50")]()


def list_cases(*options: Options) -> Cases:
    """For an op on lists. `check` tries it plain, and with each of `options`."""
    checks = [Case((5, 33001)), *(Case((3, 1001), chosen) for chosen in options)]
    timed = [Case(())], [Case((16, 65536))], [Case(()), Case("bert-large")]
    return Cases((0, 2), *timed, checks, axes="TENSORSxVALUES")


def row_cases(standard: Sequence[Shape], *options: Options) -> Cases:
    """For an op along the last axis, likewise."""
    checks = [Case((37, 100)), Case((37, 8200)), *(Case((37, 768), chosen) for chosen in options)]
    timed = [Case(shape) for shape in standard]
    return Cases(range(1, 9), timed, [Case((512, 768))], [Case((16384, 4096))], checks)


def passes_over_memory(forward: float, backward: float = 0) -> Callable[..., Work]:
    """The work of an op that must move its first tensor's bytes, or list's, so many times."""

    def work(shapes: Sequence[Shape], item_size: int, with_backward: bool, **_: Any) -> Work:
        size = sum(map(math.prod, shapes)) * item_size
        return (forward + backward * with_backward) * size / 1e9, "GB"

    return work


@dataclass(frozen=True)
class Op:
    name: str
    # sample(shape, **options): the forward kernel, then any backward ones. The op's tensors are the
    # float tensors of the forward kernel, which must have the names of the op's arguments.
    sample: Callable[..., Sample]
    # meaning(*tensors, **options), in float64. With backward kernels it returns the first result,
    # and a function from its gradient to those of the tensors. An update returns all its lists.
    meaning: Callable[..., Any]
    # work(the first tensor's shapes, bytes in a value, with_backward, size, **options).
    work: Callable[..., Work]
    cases: Cases
    # The op's other arguments, by name, from the shape.
    settings: Callable[[Any], Options] = lambda shape: {}
    # Its rivals: stock(mindspore, **options) and pytorch(torch, **options) return a function of the
    # tensors. They get their framework as an argument, so that the catalog imports neither.
    stock: Callable[..., Callable[..., Any]] | None = None
    pytorch: Callable[..., Callable[..., Any]] | None = None
    is_stock_the_same: bool = True  # If not, it is timed but not checked.
