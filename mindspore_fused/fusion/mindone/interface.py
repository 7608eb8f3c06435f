"""Attention for any family that looks its function up in mindone's `AttentionInterface`.

That lookup goes by the name in a config, which models may share, which is saved, and which also
decides how masks are built. So only the attention Cell sees our name, and only while it runs.
Families differ in what their own function computes, so each is first tried beside float64.
"""

from __future__ import annotations

import inspect
import warnings
from functools import cache
from typing import Any, Callable, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._catalog.attention import attention as meaning
from mindspore_fused._probes import relative_error
from mindspore_fused._runtime import aside, has_own_construct, is_eager, without_amp
from mindspore_fused.fusion._change import Fused, original_class, skips_dropout
from mindspore_fused.fusion.mindone.masks import bias_and_causal, is_additive
from mindspore_fused.nn._attention import say_once_that_attention_is_slow
from mindspore_fused.nn._dense import compute_dtype_of

_NAME = "mindspore_fused"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_DROPOUTS = ("attention_dropout", "dropout_prob", "dropout")
_PLAIN = (bool, int, float, str, type(None))

Function = Callable[..., Any]


class _Family(NamedTuple):
    registry: Any
    eager: Function
    parameters: tuple[str, ...]


@cache
def family_of(kind: Any) -> _Family | None:
    construct = inspect.unwrap(kind.construct)
    names = construct.__code__.co_names if inspect.isfunction(construct) else ()
    eager = [name for name in names if "eager_attention" in name and name in construct.__globals__]
    if _REGISTRY not in names or len(eager) != 1:
        return None
    parameters = _parameters(construct)[1:]
    return _Family(construct.__globals__[_REGISTRY], construct.__globals__[eager[0]], parameters)


def fault_of(cell: nn.Cell) -> str:
    chosen = getattr(vars(cell).get("config"), "_attn_implementation", None)
    is_ours = chosen in ("eager", "sdpa")
    return "" if is_ours else f"its attn_implementation is {chosen!r}, not 'eager' or 'sdpa'"


class _ConfigView:
    _attn_implementation = _NAME

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class ThroughInterface(Fused):
    def _fused_drops(self: Any) -> bool:
        rates = [vars(self).get(name) for name in _DROPOUTS]
        rates.append(getattr(self.config, "attention_dropout", None))
        return any(isinstance(rate, float) and rate > 0 for rate in rates)

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_eager():
            return _call(self, args, kwargs)
        # In a graph a bare `super()` would start from the Cell's own class.
        return super(ThroughInterface, self).construct(*args, **kwargs)  # type: ignore[misc]  # noqa: UP008


def _call(cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    family, config = family_of(original_class(cell)), cell.config
    assert family is not None
    given = {**dict(zip(family.parameters, args)), **kwargs}
    # mindone also collects the weights by wrapping a Cell's bound `construct`.
    if given.get("output_attentions") or has_own_construct(cell) or fault_of(cell):
        return cell._original_construct(*args, **kwargs)
    family.registry.register(_NAME, _attend)
    vars(cell)["config"] = _ConfigView(config)
    try:
        return cell._original_construct(*args, **kwargs)
    finally:
        vars(cell)["config"] = config


def _attend(
    cell: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **settings: Any
) -> tuple[Tensor, Any]:
    """Takes (B, H, S, D), and returns (B, S, H, D) and the weights, which we do not have."""
    family, config = family_of(original_class(cell)), cell.config
    assert family is not None
    is_sdpa = getattr(config, "_config", config)._attn_implementation == "sdpa"
    original = family.registry["sdpa"] if is_sdpa else family.eager
    if settings.get("dropout") and skips_dropout(cell):
        settings["dropout"] = 0.0
    named = dict(zip(_parameters(original)[4:], rest)) | settings
    mask = named.pop("attention_mask", None)
    is_alike = key.shape == value.shape and query.dtype == key.dtype == value.dtype
    if is_alike and _takes_kernel(cell, original, is_sdpa, query, key, mask, named):
        return _run(cell, is_sdpa, query, key, value, mask, named), None
    return original(cell, query, key, value, *rest, **settings)


@cache
def _parameters(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _is_causal(cell: Any, is_sdpa: bool, queries: int, mask: Any, settings: dict[str, Any]) -> bool:
    said = settings.get("is_causal")
    implied = queries > 1 and mask is None and getattr(cell, "is_causal", True)
    return bool(is_sdpa and (implied if said is None else said))


def _run(
    cell: Any, is_sdpa: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if is_additive(mask):
        blocked, (bias, causal) = None, bias_and_causal(mask, queries, keys)
    else:
        blocked, bias, causal = ~mask[:, :, :, :keys], None, False
    if _is_causal(cell, is_sdpa, queries, mask, settings):
        causal = "top_left"  # It blocks all that "bottom_right" does.
    options = {"causal": causal, "scale": settings.get("scaling")}
    options["compute_dtype"] = compute_dtype_of(cell)
    if k.is_contiguous():  # As a cache is.
        return ops.attention(q, k, v, blocked, bias, **options).swapaxes(1, 2).contiguous()
    q, k, v = (t.swapaxes(1, 2) for t in (q, k, v))  # Back to how the projections left them.
    return ops.attention(q, k, v, blocked, bias, layout="BSHD", **options)


def _takes_kernel(
    cell: Any,
    original: Function,
    is_sdpa: bool,
    query: Tensor,
    key: Tensor,
    mask: Any,
    settings: dict[str, Any],
) -> bool:
    if settings.get("dropout"):
        return not say_once_that_attention_is_slow("dropout")
    if not (is_additive(mask) or (mask.ndim == 4 and mask.dtype == ms.bool_)):
        return False
    code = inspect.unwrap(original).__code__
    used = {n: v for n, v in settings.items() if n in code.co_varnames or n in code.co_consts}
    if not all(isinstance(value, _PLAIN) for value in used.values()):
        return False
    form = None if mask is None else "additive" if is_additive(mask) else "bool"
    shapes = (query.shape[1], key.shape[1], min(query.shape[2], 3), key.shape[3])
    question = (is_sdpa, form, shapes, tuple(used.items()))
    answers = cell._fused_agrees
    if question not in answers:
        answers[question] = _agrees(cell, original, is_sdpa, form, shapes, used)
        if not answers[question]:
            _say_once(original_class(cell).__name__)
    return bool(answers[question])


@cache
def _say_once(class_name: str) -> None:
    warnings.warn(
        f"{class_name} keeps its own attention function for calls like this one, because that "
        "computes more than softmax(q @ k.T * scale + mask) @ v, or does not run",
        stacklevel=2,
    )


def _agrees(
    cell: Any,
    original: Function,
    is_sdpa: bool,
    form: str | None,
    shapes: tuple[int, ...],
    settings: dict[str, Any],
) -> bool:
    """Small scores show a sink in the softmax's sum, and large ones a cap."""
    heads, key_heads, queries, size = shapes
    rng, scale, keys = np.random.default_rng(0), settings.get("scaling") or size**-0.5, 8
    spread = np.array([0.5, 4, 30]).reshape(3, 1, 1, 1) / (scale * size**0.5)
    q = rng.normal(size=(3, heads, queries, size)) * spread
    k, v = rng.normal(size=(2, 3, key_heads, keys, size))
    noise = rng.normal(size=(3, 1, queries, keys))
    kept = (noise > 0) | (np.arange(keys) == 0)
    mask = {None: None, "additive": noise, "bool": kept}[form]
    causal = "top_left" if _is_causal(cell, is_sdpa, queries, mask, settings) else False
    blocked, bias = ~kept if form == "bool" else None, noise if form == "additive" else None
    want = meaning(q, k, v, blocked, bias, causal, scale)[0]

    def run() -> Any:
        tensors = [Tensor(t, ms.float32) for t in (q, k, v)]
        given = mask if mask is None else Tensor(mask, None if form == "bool" else ms.float32)
        out = original(cell, *tensors, attention_mask=given, **settings)[0]
        return out.asnumpy().swapaxes(1, 2)

    try:
        with aside(eagerly=True):
            got = without_amp(run)
    except Exception:  # Whatever the family's code raises. The real call will say it.
        return False
    return got.shape == want.shape and bool(relative_error(got, want) < 1e-4)
