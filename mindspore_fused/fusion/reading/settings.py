"""A Cell's settings: everything that its code can read, apart from the values of its weights.

A graph holds them as constants. So it stands for any Cell with equal settings, and for as long as
they stay equal.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from mindspore_fused._runtime import bookkeeping, is_wrapped, member_names
from mindspore_fused.fusion._change import original_class
from mindspore_fused.fusion.reading.code import Code, glance

Primitive = ms.ops.Primitive
_MOST_SETTINGS = 1000
_LIBRARIES = {"mindspore", "mindspore_fused", "numpy", "math", "builtins", "operator", "typing"}
_PLAIN = (type(None), bool, int, float, str, slice, type(...), np.generic, ms.dtype.Type)
_EDITS = {"append", "extend", "insert", "pop", "clear", "update", "setdefault", "add", "remove"}
_REFLECTION = {"getattr", "hasattr", "vars"}
_WRAPPED_BY = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_ABSENT = object()

_FETCH: dict[str, Callable[[Any, Any], Any]] = {
    "attribute": lambda owner, name: getattr(owner, name, _ABSENT),
    # What a dict stores. A subclass may run code for a key, as mindone's table of activations does.
    "item": lambda owner, key: dict.get(owner, key) if isinstance(owner, dict) else owner[key],
    "global": lambda function, name: function.__globals__.get(name, _ABSENT),
    "closure": lambda function, index: function.__closure__[index].cell_contents,
    # Counted from `object`, since fusing puts classes in front.
    "inherited": lambda owner, key: vars(type(owner).__mro__[key[0]]).get(key[1], _ABSENT),
}


class Setting(NamedTuple):
    """It holds plain values only, so a fused Cell can be copied and pickled."""

    owner: int  # 0 is the Cell, and n the value of the nth setting.
    how: str
    key: Any
    value: Any


def is_weight(value: Any) -> bool:
    """Whether a fused Cell looks it up at each call. A lone number is a setting."""
    return isinstance(value, Parameter) or (isinstance(value, Tensor) and value.size != 1)


def module_of(value: Any) -> str:
    is_named = isinstance(value, (type, FunctionType, BuiltinFunctionType))
    if isinstance(value, FunctionType):  # A decorator copies `__module__` from what it wraps.
        return str(value.__globals__.get("__name__"))
    if isinstance(value, nn.Cell):
        return str(original_class(value).__module__)
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if is_named else type(value)).__module__)


def is_library(value: Any) -> bool:
    return module_of(value).partition(".")[0] in _LIBRARIES


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (type(value) is tuple and all(map(_is_plain, value)))


@cache
def _arguments(primitive_type: Any) -> tuple[str, ...]:
    """Without its seeds, which differ in every layer and which no plan holds."""
    names = list(inspect.signature(primitive_type.__init__).parameters)[1:]
    return tuple(name for name in names if not name.lower().startswith("seed"))


def describe(value: Any) -> Any:
    """Equal for two values that act alike, provided that their parts do."""
    if isinstance(value, Primitive):
        arguments = _arguments(value.__class__)
        return value.name, *[repr((getattr(value, a, None), value.attrs.get(a))) for a in arguments]
    if isinstance(value, FunctionType):
        return glance(value.__code__).digest
    if isinstance(value, Tensor):
        number = None if is_weight(value) else value.item()
        return "Tensor", value.shape, str(value.dtype), number
    if _is_plain(value):
        return repr(value)
    if isinstance(value, nn.Cell):
        return *_describe_cell(value), is_wrapped(value), len(value._cells)
    if isinstance(value, (tuple, list)):
        return len(value)
    if isinstance(value, (dict, set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return module_of(value), getattr(value, "__name__", type(value).__name__)


def _describe_cell(cell: nn.Cell) -> tuple[Any, ...]:
    kind = original_class(cell)
    return kind.__module__, kind.__qualname__, str(cell.mixed_precision_type)


class Settings(NamedTuple):
    cell: tuple[Any, ...]
    parts: tuple[Setting, ...]

    def holders(self, cell: nn.Cell) -> list[Any] | None:
        """The Cell and the values of its settings, or None if it has other settings."""
        if _describe_cell(cell) != self.cell:
            return None
        values = [cell]
        for owner, how, key, described in self.parts:
            value = _FETCH[how](values[owner], key)
            if value is not cell and describe(value) != described:
                return None
            values.append(value)
        return values


class Survey:
    """Follows the names in a Cell's code to what they lead to, but not into `beyond`."""

    def __init__(self, cell: nn.Cell, beyond: Callable[[nn.Cell], bool] = lambda _: False) -> None:
        self._beyond = beyond
        self.names = {"construct"}
        self.own_code: set[Code] = set()  # Not MindSpore's.
        known = 0
        # A helper may name more of an object that the walk has passed.
        while known < len(self.names) + len(self.own_code):
            known = len(self.names) + len(self.own_code)
            self._walk(cell)

    def _walk(self, cell: nn.Cell) -> None:
        self.values: list[Any] = [cell]
        parts: list[Setting] = []
        seen = set()
        for index, owner in enumerate(self.values):  # It grows meanwhile.
            if len(parts) > _MOST_SETTINGS:
                break
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            for how, key in list(self._parts(owner)):
                value = _FETCH[how](owner, key)
                is_beyond = isinstance(value, nn.Cell) and value is not cell and self._beyond(value)
                if not is_beyond:
                    parts.append(Setting(index, how, key, describe(value)))
                    self.values.append(value)
        self.is_whole = len(parts) <= _MOST_SETTINGS
        self.settings = Settings(_describe_cell(cell), tuple(parts))

    def _parts(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if _is_plain(owner) or isinstance(owner, (Tensor, np.ndarray)):
            return
        if isinstance(owner, Primitive):
            yield from [("attribute", "fn")] * _is_constexpr(owner)
        elif isinstance(owner, (tuple, list, dict)):
            keys = owner if isinstance(owner, dict) else range(len(owner))
            yield from (("item", key) for key in list(keys)[: _MOST_SETTINGS + 1])
        elif type(owner) in _WRAPPED_BY:
            yield from (("attribute", name) for name in _WRAPPED_BY[type(owner)])
        elif isinstance(owner, FunctionType):
            yield from self._function_parts(owner)
        elif isinstance(owner, nn.Cell) or not is_library(owner):
            yield from self._object_parts(owner)

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        if is_library(function):
            if "." in function.__qualname__:  # A stock Cell's method, which reads its settings.
                self.names |= glance(inspect.unwrap(function).__code__).attributes
            if hasattr(function, "__wrapped__"):
                yield "attribute", "__wrapped__"
            return
        code = glance(function.__code__)
        self.own_code.add(code)
        self.names |= code.attributes
        yield from (
            ("attribute", n) for n in ("__defaults__", "__kwdefaults__") if getattr(function, n)
        )
        yield from (("global", name) for name in sorted(code.globals & function.__globals__.keys()))
        for index, name in enumerate(function.__code__.co_freevars):
            if name != "__class__":
                yield "closure", index

    def _object_parts(self, owner: Any) -> Iterator[tuple[str, Any]]:
        is_cell = isinstance(owner, nn.Cell)
        classes = [] if isinstance(owner, (type, ModuleType)) else type(owner).__mro__
        if is_cell:
            classes = [c for c in original_class(owner).__mro__ if c not in nn.Cell.__mro__]
        members = _members(owner)
        sought = {s for code in self.own_code if code.globals & _REFLECTION for s in code.strings}
        names = self.names | {"__call__"} | (members if self._reads_any(owner) else set())
        for name in sorted(names - bookkeeping() if is_cell else names):
            definers = [c for c in classes if name in vars(c) and c is not object]
            for definer in definers:
                mro = type(owner).__mro__
                yield "inherited", (mro.index(definer) - len(mro), name)
            is_computed = any(isinstance(vars(c)[name], property) for c in definers)
            is_sought = name in sought  # As by `hasattr`, so its absence counts.
            if (
                (name in members or definers or is_sought)
                and not is_computed
                and name != "construct"
            ):
                yield "attribute", name
        if isinstance(owner, type) and "construct" in vars(owner):
            yield "attribute", "construct"

    def _reads_any(self, owner: Any) -> bool:
        if isinstance(owner, (nn.CellList, nn.SequentialCell, nn.CellDict)):
            return True
        by_reflection = any(code.globals & _REFLECTION for code in self.own_code)
        walks = self.names & {"cells", "name_cells", "get_parameters", "trainable_params"}
        return isinstance(owner, nn.Cell) and (by_reflection or bool(walks))

    @property
    def calls(self) -> set[str]:
        """In lower case, without underscores: `ops.ReduceMean` and `reduce_mean` are one."""
        names = {name for code in self.own_code for name in code.calls}
        for setting, value in zip(self.settings.parts, self.values[1:]):
            owner = self.values[setting.owner]
            if isinstance(owner, nn.Cell) and is_library(owner):
                continue
            if isinstance(value, Primitive):
                names.add("constexpr" if _is_constexpr(value) else value.name)
            elif isinstance(value, FunctionType) and module_of(value).startswith("mindspore."):
                names.add(value.__name__)
        return {name.lower().replace("_", "").removesuffix("ext") for name in names}

    @property
    def constants(self) -> list[Any]:
        held = [v.item() if isinstance(v, Tensor) and not is_weight(v) else v for v in self.values]
        codes = sorted(self.own_code, key=lambda code: code.digest)
        return [c for code in codes for c in code.constants] + list(filter(_is_plain, held))

    @property
    def has_effect(self) -> bool:
        """One that Python has, which a graph may leave out."""
        own = self.own_code
        edits = any(code.stores_items or code.calls & _EDITS for code in own)
        holds_container = any(isinstance(value, (list, dict, set)) for value in self.values)
        writes = any(code.stores or code.globals & {"print", "setattr", "open"} for code in own)
        return writes or (edits and holds_container)


def _is_constexpr(primitive: Any) -> bool:
    return isinstance(getattr(primitive, "fn", None), FunctionType)


def _members(owner: Any) -> set[str]:
    if isinstance(owner, nn.Cell):
        return {name for name in member_names(owner) if not name.startswith("_fused_")}
    return set(dir(owner) if isinstance(owner, type) else getattr(owner, "__dict__", ()))
