"""What bytecode shows at a glance, and a graph would hide."""

from __future__ import annotations

import dis
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_OPERATORS = {"@": "matmul", "BINARY_MATRIX_MULTIPLY": "matmul", "**": "pow", "BINARY_POWER": "pow"}


class Code(NamedTuple):
    digest: str
    attributes: frozenset[str]
    strings: frozenset[str]  # `getattr` may get them.
    globals: frozenset[str]
    calls: frozenset[str]  # The functions, methods and operators that may act on a Tensor.
    constants: tuple[object, ...]
    stores: bool  # To something that outlives the call.
    stores_items: bool
    loops: bool  # For a count that no container limits.
    measures: bool  # It takes `len` of what may be a Tensor.
    branches: bool  # On more than a flag, or whether something is None.


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_while(steps: list[dis.Instruction]) -> bool:
    starts = {step.offset for step in steps if step.opname in ("FOR_ITER", "EXTENDED_ARG")}
    jumps = [step for step in steps if "JUMP" in step.opname]
    return any(jump.argval < jump.offset and jump.argval not in starts for jump in jumps)


def _is_decision(before: dis.Instruction, step: dis.Instruction) -> bool:
    is_jump = "JUMP_IF" in step.opname or "_IF_" in step.opname
    is_on_flag = before.opname in ("IS_OP", "LOAD_ATTR") or "NONE" in step.opname
    return step.opname in ("COMPARE_OP", "CONTAINS_OP") or (is_jump and not is_on_flag)


def _is_len_of_a_local(first: dis.Instruction, third: dis.Instruction) -> bool:
    return first.opname == "LOAD_GLOBAL" and first.argval == "len" and third.opname not in _LOOKUPS


def _call(before: dis.Instruction, step: dis.Instruction) -> str | None:
    if step.opname in _LOOKUPS:
        return None if before.argval in ("self", "math", "np", "numpy") else step.argval
    return _OPERATORS.get(step.argrepr if step.opname == "BINARY_OP" else step.opname)


@lru_cache(maxsize=4096)
def glance(code: CodeType) -> Code:
    bodies = [list(dis.get_instructions(body)) for body in _nested(code)]
    steps = [step for body in bodies for step in body]
    constants = [c for body in _nested(code) for c in body.co_consts if not isinstance(c, CodeType)]

    def named_by(*opnames: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in opnames)

    strings = {c for c in constants if isinstance(c, str) and c.isidentifier()}
    global_names = named_by("LOAD_GLOBAL")
    text = repr([(body.co_code, body.co_names) for body in _nested(code)]) + repr(constants)
    return Code(
        digest=hashlib.sha256(text.encode()).hexdigest(),
        attributes=named_by(*_LOOKUPS) | strings,
        strings=frozenset(strings),
        globals=global_names,
        calls=frozenset(filter(None, map(_call, steps, steps[1:]))) | global_names,
        constants=tuple(constants),
        stores=bool(named_by(*_STORES) or named_by("STORE_DEREF") & set(code.co_freevars)),
        stores_items=any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in steps),
        loops="range" in global_names or any(map(_is_while, bodies)),
        measures=any(map(_is_len_of_a_local, steps, steps[2:])),
        branches=bool(global_names & {"min", "max"}) or any(map(_is_decision, steps, steps[1:])),
    )
