"""The loss that a language model computes when it is given `labels`.

A model keeps its class, whose name mindone saves and looks up. It gets an attribute instead.
"""

from __future__ import annotations

import inspect
from functools import cache, wraps
from types import MethodType
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, nn

from mindspore_fused import ops
from mindspore_fused._runtime import has_own_construct, without_amp
from mindspore_fused._runtime.between_kernels import reshape
from mindspore_fused.fusion._change import Change, class_name
from mindspore_fused.fusion.mindone import is_whole_model
from mindspore_fused.ops._precision import cast

Loss = Callable[..., Tensor]


def masked_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    rows = reshape(without_amp(cast, logits, ms.float32), (-1, vocab_size))
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = ops.cross_entropy(rows, labels.reshape(-1), None, ignore_index, reduction)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """It shifts the labels, which spares a copy of the logits."""
    if shift_labels is None:
        last = ms.ops.full((*labels.shape[:-1], 1), ignore_index, dtype=labels.dtype)
        shift_labels = ms.ops.cat((labels[..., 1:], last), -1)
    return masked_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


_MODELS, _LOSSES = "mindone.transformers.models", "mindone.transformers.loss.loss_utils"
# For the models that ask their `loss_function`.
_BY_FUNCTION: dict[str, Loss] = {
    f"{_LOSSES}.ForCausalLMLoss": causal_loss,
    f"{_LOSSES}.ForMaskedLMLoss": masked_loss,
}
# These make a CrossEntropyLoss in their `construct`.
_BY_CLASS: dict[str, Loss] = {
    f"{_MODELS}.bert.modeling_bert.BertForMaskedLM": masked_loss,
    f"{_MODELS}.gpt2.modeling_gpt2.GPT2LMHeadModel": causal_loss,
    f"{_MODELS}.qwen2.modeling_qwen2.Qwen2ForCausalLM": causal_loss,
}


@cache
def _with_loss(construct: Callable[..., Any], loss: Loss) -> Callable[..., Any]:
    signature = inspect.signature(construct)

    # `generate` reads its signature. A graph unwraps it, and so has stock's loss.
    @wraps(construct)
    def with_loss(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        labels, call.arguments["labels"] = call.arguments.get("labels"), None
        out = construct(*call.args, **call.kwargs)
        if labels is None:
            return out
        value = loss(out[0], labels, out[0].shape[-1])
        return (value, *out) if isinstance(out, tuple) else type(out)(loss=value, **out)

    return with_loss


def change_for(model: nn.Cell) -> Change | None:
    construct = type(model).construct
    if not is_whole_model(model) or has_own_construct(model):
        return None
    if loss := _BY_CLASS.get(class_name(type(model))):
        bound = MethodType(_with_loss(construct, loss), model)
        return Change("cross-entropy, in eager calls", None, {"construct": bound})
    asks = "loss_function" in inspect.unwrap(construct).__code__.co_names
    if not asks or getattr(model, "loss_type", None) is None:  # Then mindone only guesses.
        return None
    stock = getattr(model, "loss_function", None)
    loss = _BY_FUNCTION.get(class_name(stock)) if inspect.isfunction(stock) else None
    return Change("cross-entropy", None, {"_loss_function": loss}) if loss else None
