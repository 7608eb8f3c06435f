"""Programs written against a release keep working, so interface.txt may only ever gain lines.

A line changes only by gaining an optional argument at its end.
"""

import inspect
from pathlib import Path

import mindspore_fused as msf
from mindspore_fused import cli
from mindspore_fused._catalog import SIGNATURES
from mindspore_fused._runtime.choice import Explanation
from mindspore_fused.benchmark.report import Report as BenchmarkReport
from mindspore_fused.fusion._fuse import Report


def signature(function):
    def described(p):
        star = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "keyword "}.get(
            p.kind, ""
        )
        default = "<function>" if inspect.isfunction(p.default) else repr(p.default)
        return star + p.name + ("" if p.default is p.empty else f"={default}")

    return f"({', '.join(map(described, inspect.signature(function).parameters.values()))})"


def members(path, cls):
    for owner in cls.__mro__:
        for name, member in vars(owner).items() if "mindspore_fused" in owner.__module__ else ():
            if isinstance(member, property) and name[0] != "_":
                yield f"{path}.{name}"
            elif inspect.isfunction(member) and (
                name[0] != "_" or name in ("__init__", "__getitem__")
            ):
                yield f"{path}.{name}{signature(getattr(cls, name))}"


def interface(path, module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from interface(f"{path}.{name}", member)
        elif inspect.isclass(member):
            yield from members(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}{signature(member)}"


def flags():
    for command, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            for choice in action.choices or [""]:
                yield f"mindspore-fused {command} {action.option_strings[-1]} {choice}".strip()


def current():
    returned = [
        *members("Report", Report),
        *(line for line in members("BenchmarkReport", BenchmarkReport) if "__init__" not in line),
        *(f"Report.{name}" for name in vars(Report()) if name[0] != "_"),
    ]
    returned += [f"Explanation.{name}" for name in Explanation.__dataclass_fields__]
    return sorted({*interface("msf", msf), *returned, *flags()})


def recorded(name):
    return set(Path(__file__).with_name(name).read_text().splitlines())


def test_public_interface():
    lines = recorded("interface.txt")
    ops = [line.split(".")[2].split("(")[0] for line in lines if line.startswith("msf.ops.")]
    assert set(current()) == lines | {f"mindspore-fused bench --ops {op}" for op in ops}


def test_entry_points_keep_their_arguments():
    """An exported MindIR calls them by name and position."""
    found = {f"{k.name} {' '.join(k.inputs)} -> {' '.join(k.outputs)}" for k in SIGNATURES.values()}
    assert found >= recorded("entry_points.txt")
