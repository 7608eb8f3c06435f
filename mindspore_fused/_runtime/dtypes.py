"""MindSpore's dtypes, and the names that the catalog and the entry points have for them."""

from __future__ import annotations

from typing import Any

import mindspore as ms

BY_NAME: dict[str, Any] = {"bool": ms.bool_} | {
    name: getattr(ms, name)
    for name in ["float32", "float16", "bfloat16", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
NAMES: dict[Any, str] = {dtype: name for name, dtype in BY_NAME.items()}
