"""Importing this lets the package's NumPy-only modules load without their __init__.py."""

import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

for name in ("mindspore_fused", "mindspore_fused.benchmark"):
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = [str(ROOT.joinpath(*name.split(".")))]
