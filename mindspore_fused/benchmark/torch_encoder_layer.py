"""PyTorch's side of bench/encoder_layer.py, where the worker can import it."""

from __future__ import annotations

from typing import Any, Callable


def encoder_layer(torch: Any, heads: int) -> Callable[..., Any]:
    """Post-norm and batch first, with the weights in MindSpore's order."""
    functional = torch.nn.functional

    def layer(x: Any, *weights: Any) -> Any:
        packed, project, widen, narrow, norm1, norm2 = zip(weights[::2], weights[1::2])
        qkv = functional.linear(x, *packed).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        x = functional.layer_norm(x + functional.linear(mixed, *project), x.shape[-1:], *norm1)
        hidden = functional.gelu(functional.linear(x, *widen))
        return functional.layer_norm(x + functional.linear(hidden, *narrow), x.shape[-1:], *norm2)

    return layer
