"""Copies of many tensors in place. EMA and LARS use it, and it is not public."""

from __future__ import annotations

from collections.abc import Sequence

from mindspore_fused._catalog._meaning import Array
from mindspore_fused._catalog._sample import Sample, list_samples
from mindspore_fused._catalog._signature import Each, Float, Scalar, Signature, Updated, Workspace


def _copy(targets: Sequence[Array], sources: Sequence[Array], condition: float) -> dict[str, Array]:
    return {"targets": sources if condition else targets}


# In the place of two floats, a pair may be two integer tensors of one dtype.
COPY = Signature(
    "Copy",
    {"targets": Updated(Each(Float())), "sources": Each(Float()), "condition": Scalar},
    {"workspace": Workspace},
    _copy,
)

# "" is the call's dtype.
INTEGERS = ("int32", "int64", "bool", "int16", "uint8")
TARGETS, SOURCES = ("float32", "", "", *INTEGERS), ("", "float32", "", *INTEGERS)
MIXED_LIST = [(9001,), (), (3, 7), (5,), (8195,), (11,), (3,), (33,)]

_DUE = Sample(
    COPY, shapes=MIXED_LIST, dtypes={"targets": TARGETS, "sources": SOURCES}, condition=1.0
)
SAMPLES = list_samples(_DUE, _DUE.but(condition=0.0))
OPS = ()
