"""Finds and opens the package's native files, and says what is wrong with one that will not do."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import struct
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).resolve().parent.parent
INTERFACE = 7  # As in csrc/core/aot.h.

_CURE = "Reinstall the package to rebuild it"


class Unavailable(Exception):
    """A device has no usable kernels. The message gives the cause and the cure."""


@cache
def warn_of_fallback(cause: str) -> None:
    """Once for each cause."""
    warnings.warn(f"mindspore_fused runs on its slower fallback: {cause}", RuntimeWarning, 2)


def _require_whole(path: Path) -> None:
    """Loading a truncated library would kill the process with SIGBUS."""
    if not path.exists():
        raise Unavailable(f"{path} is missing. {_CURE}")
    with path.open("rb") as file:
        header = file.read(64).ljust(64, b"\xff")
    table, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)  # It comes last.
    if path.stat().st_size < table + entry_size * entries:
        raise Unavailable(f"{path} is truncated or damaged. {_CURE}")


def open_kernels(path: Path) -> ctypes.CDLL:
    _require_whole(path)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{error}. {_CURE}") from None
    if not hasattr(library, "Interface") or library.Interface() != INTERFACE:
        raise Unavailable(f"{path} belongs to another version. {_CURE}")
    return library


@cache
def host() -> ModuleType:
    found = importlib.util.find_spec("mindspore_fused._host")
    if found is None or found.origin is None:
        raise Unavailable(
            "this checkout is unbuilt. Run `make build` or `pip install -e .` in it"
            if (PACKAGE.parent / "CMakeLists.txt").exists()
            else "the package was installed without a C++ compiler. Install one, then reinstall"
        )
    _require_whole(Path(found.origin))
    try:
        return importlib.import_module(found.name)
    except ImportError as error:
        raise Unavailable(f"{error}. {_CURE}") from None
