"""Reads a small Cell's source as a formula of its input, without running it.

It follows straight-line code through attributes, helper methods and child Cells. A call that it
does not know stays in the formula as an atom, which no pattern will match.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
import textwrap
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from mindspore_fused._runtime import can_bypass
from mindspore_fused.fusion._algebra import Formula, atom, lift

_FLOATS = (ms.float16, ms.bfloat16, ms.float32, ms.float64)


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Value:
    formula: Formula
    dtype: Any  # None for a Python number, which takes the other operand's.


def _mean(x: Value, axis: Any = None, keep_dims: Any = False, **others: Any) -> Value:
    axis, keep_dims = others.pop("dim", axis), others.pop("keepdim", keep_dims)
    is_over_last = axis in (-1, (-1,), [-1]) and others.pop("keepdims", keep_dims) and not others
    return Value(atom("mean" if is_over_last else "other mean", x.formula), x.dtype)


def _cast(x: Value, dtype: Any) -> Value:
    return Value(x.formula if dtype in _FLOATS else atom("cast", x.formula), dtype)


def _power(x: Formula, exponent: Formula) -> Formula:
    return x**exponent.constant if exponent.is_constant else atom("power", x, exponent)


# Under each name, `ops`, `mint` and Tensor mean the same.
_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": _power,
    "square": lambda x: x**2,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: x**-1,
    "erf": partial(atom, "erf"),
    "tanh": partial(atom, "tanh"),
}
_NAMES = {
    **{getattr(owner, name): name for owner in (ops, mint) for name in (*_ARITHMETIC, "mean")},
    **{getattr(ops, name.title()): name for name in (*_ARITHMETIC, "cast")},
    ops.RealDiv: "div",
    ops.cast: "cast",
    ops.ReduceMean: "mean",
}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


@cache
def _body(function: Any) -> list[ast.stmt]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        raise Unreadable from None
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        raise Unreadable
    return definition.body[ast.get_docstring(definition) is not None :]


class Reader:
    """`tensors` collects the operands that are no constants, by the id in their atoms."""

    def __init__(self, cell: nn.Cell) -> None:
        self._cell, self._calls = cell, 0
        self.tensors: dict[int, Tensor] = {}

    def read(self, dtype: Any) -> Value:
        try:
            return self._value(self._follow(self._cell.construct, [Value(atom("x"), dtype)], {}))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise Unreadable from None

    def _follow(self, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        if self._calls > 8:
            raise Unreadable
        function = method.__func__
        given = inspect.signature(function).bind(method.__self__, *args, **kwargs)
        outer = inspect.getclosurevars(function)
        names = {**outer.globals, **outer.nonlocals, **given.arguments}
        for statement in _body(function):
            if isinstance(statement, ast.Return):
                return self._evaluate(statement.value, names)
            targets = statement.targets if isinstance(statement, ast.Assign) else []
            if len(targets) != 1 or not isinstance(targets[0], ast.Name):
                raise Unreadable
            names[targets[0].id] = self._evaluate(statement.value, names)  # type: ignore[attr-defined]
        raise Unreadable

    def _evaluate(self, node: Any, names: dict[str, Any]) -> Any:
        inner = partial(self._evaluate, names=names)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return names[node.id]
        if isinstance(node, (ast.Tuple, ast.List)):
            return tuple(map(inner, node.elts))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -inner(node.operand)
        if isinstance(node, ast.BinOp):
            return self._apply(_OPERATORS[type(node.op)], [inner(node.left), inner(node.right)], {})
        if isinstance(node, ast.Attribute):
            owner = inner(node.value)
            if isinstance(owner, (Value, Tensor)) and node.attr != "dtype":
                return _Method("cast" if node.attr in ("astype", "to") else node.attr, owner)
            return getattr(owner, node.attr)
        if isinstance(node, ast.Call):
            kwargs = {keyword.arg or "": inner(keyword.value) for keyword in node.keywords}
            return self._call(inner(node.func), list(map(inner, node.args)), kwargs)
        raise Unreadable

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, _Method):
            return self._apply(callee.name, [callee.owner, *args], kwargs)
        if isinstance(callee, nn.Cell) and can_bypass(callee, self._cell):
            return self._follow(callee.construct, args, kwargs)
        if inspect.ismethod(callee) and isinstance(callee.__self__, nn.Cell):
            return self._follow(callee, args, kwargs)
        if callee is math.sqrt:
            return self._apply("sqrt", args, kwargs)
        if callee is Tensor and isinstance(args[0], (int, float, Value)):
            return _cast(self._value(args[0]), [*args[1:], *kwargs.values(), ms.float32][0])
        if type(callee) is ops.ReduceMean:
            kwargs = {**kwargs, "keep_dims": callee.keep_dims}
        return self._apply(_NAMES.get(type(callee)) or _NAMES.get(callee, ""), args, kwargs)

    def _apply(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Value:
        if name in ("mean", "cast"):
            special: Any = _mean if name == "mean" else _cast
            return special(self._value(args[0]), *args[1:], **kwargs)
        if name not in _ARITHMETIC or kwargs:
            operands = [arg for arg in args if isinstance(arg, Value)]
            if name.endswith("_") or not operands:  # In place, or nothing to do with the input.
                raise Unreadable
            return Value(atom("unknown", *[v.formula for v in operands]), operands[0].dtype)
        operands = list(map(self._value, args))
        dtypes = {v.dtype for v in operands if v.dtype in _FLOATS}
        widest = ms.float64 if ms.float64 in dtypes else ms.float32
        dtype = widest if len(dtypes) > 1 else next(iter(dtypes), None)
        return Value(_ARITHMETIC[name](*[v.formula for v in operands]), dtype)

    def _value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Tensor):
            return Value(lift(operand), None)
        # A Parameter may change, so it is never a constant.
        if operand.shape in ((), (1,)) and not isinstance(operand, ms.Parameter):
            return Value(lift(operand.asnumpy().item()), operand.dtype)
        self.tensors[id(operand)] = operand
        return Value(atom("tensor", id(operand)), operand.dtype)


@dataclass(frozen=True)
class _Method:
    name: str
    owner: Any
