"""MindSpore's graph of a Cell, with one spelling for each op and nothing that only orders them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mindspore_fused._runtime import mind_ir
from mindspore_fused.fusion.reading.stand_in import StandIn

FLOATS = ("float16", "bfloat16", "float32", "float64")
LAYOUT_OPS = ("Reshape", "Transpose", "BroadcastTo")
# By MindIR's numbers.
_DTYPES = dict(enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64"), 1))
_DTYPES |= {9: "bool", 10: "float16", 11: "float64", 16: "bfloat16", 17: "float64"}
_SEQUENCES = (20, 21)

_SPELLINGS = {
    "Add": "Adds AddScalar AddV2 BiasAdd",
    "Sub": "Subs SubScalar",
    "Mul": "Muls",
    "Div": "Divs RealDiv",
    "Pow": "PowTensorScalar",
    "Reciprocal": "Inv",
    "ReduceMean": "Mean",
    "ReduceSum": "Sum",
    "MatMul": "BatchMatMul Mm",
    "Reshape": "View ExpandDims Squeeze Flatten",
    "Cast": "ToDtype Clone",
}
_CANONICAL = {other: op for op, others in _SPELLINGS.items() for other in others.split()}
_PASS_ON = ("Load", "Depend", "TensorMove", "Identity", "Contiguous")


class Unreadable(Exception):
    """Says why, in words for the report."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op, or an "Argument", "Weight" or "Constant" whose `value` is its name, path or value."""

    op: str
    inputs: tuple[Node, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = ""
    value: Any = None
    scope: str = ""  # The child Cells that it is in.


def constant(value: Any) -> Node:
    return Node("Constant", shape=np.shape(value), value=value)


@dataclass(frozen=True)
class Graph:
    output: Node
    nodes: tuple[Node, ...]  # Those that the output needs, each after its inputs.
    has_effect: bool
    has_branches: bool

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]

    @property
    def coarsest(self) -> str:
        """The float dtype that limits its accuracy."""
        used = {node.dtype for node in self.nodes}
        return next((dtype for dtype in ("bfloat16", "float16") if dtype in used), "float32")


def read(stand_in: StandIn, arguments: Mapping[str, Any]) -> Graph:
    """`arguments` has every parameter of `construct`, in order."""
    try:
        model = mind_ir(stand_in.cell, list(arguments.values()))
    except Exception as error:  # The compiler passes on whatever the Cell's code raises.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if "PyExecute" in cause or "PyInterpret" in cause:
            cause = "a part of it runs only as Python"
        raise Unreadable(f"MindSpore cannot compile it ({cause[:120].rstrip('.')})") from None
    return _Parser(model, stand_in, arguments).graph()


def _tensor(proto: Any) -> Any:
    dtype = _DTYPES.get(proto.data_type)
    if dtype is None:
        return None
    if dtype == "bfloat16":
        values = (np.frombuffer(proto.raw_data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(proto.raw_data, dtype)
    return values.reshape(tuple(proto.dims)) if values.size else None


def _value(attribute: Any) -> Any:
    if attribute.type in _SEQUENCES:
        return tuple(map(_value, attribute.values))
    if attribute.tensors:
        return _tensor(attribute.tensors[0])
    for field, value in attribute.ListFields():
        if field.name in ("i", "f", "d"):
            return value
        if field.name in ("ints", "floats", "doubles"):
            return value[0]
    return None


def _form(tensors: Sequence[Any]) -> dict[str, Any]:
    if not tensors:
        return {}
    return {"shape": tuple(tensors[0].dims), "dtype": _DTYPES.get(tensors[0].data_type, "")}


def _swapped(node: Node, first: int = -2, second: int = -1) -> Node:
    order = list(range(len(node.shape)))
    order[first], order[second] = order[second], order[first]
    shape = tuple(node.shape[axis] for axis in order)
    return Node("Transpose", (node, constant(tuple(order))), shape, node.dtype)


def _scaled(node: Node, factor: Node) -> Node:
    return Node("Mul", (node, factor), node.shape, node.dtype)


def _takes_all(op: str, node: Node) -> bool:
    """As `mask[:, None]` does."""
    is_forward = op == "Slice" or (
        op == "StridedSlice" and np.all(node.inputs[3].value == np.array(1))
    )
    return bool(is_forward) and math.prod(node.shape) == math.prod(node.inputs[0].shape)


def _respelled(node: Node) -> Node:
    """Products have no flags, sums no factor, and a difference is a sum."""
    op, inputs = node.op, node.inputs
    if op == "TransposeExt":
        return _swapped(inputs[0], inputs[1].value, inputs[2].value)
    op = op.removesuffix("Ext")
    op = _CANONICAL.get(op, op)
    if _takes_all(op, node):
        return replace(node, op="Reshape")
    if op == "Dense":
        product = replace(node, op="MatMul", inputs=(inputs[0], _swapped(inputs[1])))
        is_biased = len(inputs) > 2 and inputs[2].dtype
        return replace(node, op="Add", inputs=(product, inputs[2])) if is_biased else product
    if op == "MatMul" and len(inputs) == 4:
        inputs = tuple(_swapped(x) if flag.value else x for x, flag in zip(inputs, inputs[2:]))
    elif op in ("Add", "Sub"):
        has_factor = node.op.endswith(("Ext", "Scalar", "s")) and len(inputs) > 2
        other = _scaled(inputs[1], inputs[2]) if has_factor else inputs[1]
        op, inputs = "Add", (inputs[0], _scaled(other, constant(-1)) if op == "Sub" else other)
    elif op == "Neg":
        return _scaled(inputs[0], constant(-1))
    return replace(node, op=op, inputs=inputs)


class _Parser:
    def __init__(self, model: Any, stand_in: StandIn, arguments: Mapping[str, Any]) -> None:
        self._model, self._has_effect = model, False
        self._overwritten: dict[Node, Node] = {}
        self._effects = {
            primitive.op_type
            for primitive in model.primitives
            if any(a.name in ("side_effect_mem", "side_effect_io") for a in primitive.attribute)
        } - {"Generator"}  # It only feeds a dropout.
        paths = {weight.name: path for path, weight in stand_in.weights.items()}
        self._nodes = {}
        for weight in model.graph.parameter:
            path = paths.get(weight.name.partition(":")[2])
            op = "Weight" if path else "Foreign"
            self._nodes[weight.name] = Node(op, value=path, **_form([weight]))
        names = list(arguments)
        if len(names) != len(model.graph.input):  # The constants are gone.
            names = [name for name, value in arguments.items() if hasattr(value, "dtype")]
        for name, given in zip(names, model.graph.input):
            self._nodes[given.name] = Node("Argument", value=name, **_form(given.tensor))

    def graph(self) -> Graph:
        for proto in self._model.graph.node:
            self._nodes[proto.output[0]] = self._node(proto)
        output = self._named(self._model.graph.output[0].name)
        return Graph(output, needed_by(output), self._has_effect, bool(self._model.functions))

    def _named(self, name: str) -> Node:
        node = self._nodes.get(name, Node("Foreign"))
        while node in self._overwritten:
            node = self._overwritten[node]
        return node

    def _node(self, proto: Any) -> Node:
        if proto.op_type == "Constant":
            value = _value(proto.attribute[0])
            return Node("Constant", value=value, **_form(proto.attribute[0].tensors))
        spelling = proto.op_type.removeprefix("REF::").partition(":")[0]
        inputs = tuple(map(self._named, proto.input))
        form = _form([t for a in proto.attribute if a.name == "shape" for t in a.tensors])
        if spelling in _PASS_ON:
            return inputs[0]
        if spelling == "UpdateState":
            return constant(None)
        if spelling == "TupleGetItem" and inputs[0].op.startswith("Dropout"):
            return (
                replace(inputs[0], op="Dropout", **form) if inputs[1].value == 0 else Node("Mask")
            )
        if spelling == "TupleGetItem" and inputs[0].op == "ReduceStd":
            return replace(inputs[0], op=("Std", "ReduceMean")[inputs[1].value], **form)
        op = spelling.removeprefix("Inplace")
        op = op if op == "View" else op.removesuffix("View")
        is_in_place = spelling.startswith("Inplace")
        if is_in_place:
            inputs = inputs[:-1]  # The last only orders it.
        node = _respelled(Node(op, inputs, scope=proto.domain, **form))
        if is_in_place and _is_temporary(inputs[0]):
            self._overwritten[inputs[0]] = node
        elif is_in_place or spelling in self._effects:
            self._has_effect = True
        return node


def _is_temporary(node: Node) -> bool:
    """Whether it owns its memory, which is neither the caller's nor the Cell's."""
    return bool(node.inputs) and node.op not in LAYOUT_OPS


def needed_by(output: Node) -> tuple[Node, ...]:
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        missing = [node for node in waiting[-1].inputs if node not in done]
        if missing:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return tuple(done)
