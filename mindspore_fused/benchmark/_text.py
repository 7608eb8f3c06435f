"""Reports as plain text."""

from __future__ import annotations

import io

from rich.console import Console, RenderableType


def rendered(*parts: RenderableType) -> str:
    """Names are the user's, so nothing is read as markup or as an emoji, and nothing is wrapped."""
    text = io.StringIO()
    console = Console(
        file=text, width=10_000, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")
