"""Importing this lets the package's NumPy-only modules load without its __init__.py."""

import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

package = sys.modules["mindspore_fused"] = types.ModuleType("mindspore_fused")
package.__path__ = [str(ROOT / "mindspore_fused")]
