"""Which cells are fused, and into what."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import mindspore as ms
from mindspore import mint, nn

from mindspore_fused import nn as fused_nn
from mindspore_fused._runtime import (
    has_own_construct,
    is_on_ascend,
    is_on_cpu,
    takes_vendors,
    why_no_kernels,
)
from mindspore_fused.fusion import _grafts, _known_attention
from mindspore_fused.fusion._change import Change, Fused, Outcome, Skip, class_name, graft
from mindspore_fused.fusion.mindone import bert, gpt2, inputs, interface, llama, losses
from mindspore_fused.fusion.mindone.parts import ACTIVATIONS
from mindspore_fused.fusion.reading.sightings import ATTENTION, BY_HAND

Builder = Callable[[Any], Any]
Rule = Callable[[Any], Outcome]

_builders: dict[type, Builder] = {}


def register_fusion(cell_type: type, builder: Builder) -> None:
    """Teaches `fuse` a class. `builder(cell)` returns a Cell that computes the same from the same
    Parameter objects, or None to leave the cell alone."""
    if not (isinstance(cell_type, type) and issubclass(cell_type, nn.Cell)):
        raise TypeError(f"cell_type must be a subclass of Cell, not {cell_type!r}")
    if not callable(builder):
        raise TypeError(f"builder must be callable, not {type(builder).__name__}")
    _builders[cell_type] = builder


def _registered(cell: nn.Cell) -> Outcome:
    names = [(p, p.name) for p in cell.get_parameters()]
    try:
        replacement = _builders[type(cell)](cell)
    finally:
        for parameter, name in names:  # Adopting a Cell renames its Parameters.
            parameter.name = name
    if replacement is None:
        return Skip("its builder declined")
    owner = f"the builder for {type(cell).__name__}"
    if not isinstance(replacement, nn.Cell):
        raise TypeError(f"{owner} must return a Cell or None, not {type(replacement).__name__}")
    if any(part is cell for _, part in replacement.cells_and_names()):
        raise ValueError(f"{owner} must not return or wrap the cell itself")
    known = {id(parameter) for parameter, _ in names}
    if added := [p.name for p in replacement.get_parameters() if id(p) not in known]:
        raise ValueError(f"{owner} made Parameters that no optimizer or checkpoint knows: {added}")
    parts = {id(part) for _, part in cell.cells_and_names()}
    for _, part in replacement.cells_and_names():
        if id(part) not in parts:
            part.add_flags(**{**cell.get_flags(), "training": cell.training})
    new_class = graft(_grafts.Replaced, cell)
    return Change(type(replacement).__name__, new_class, {"_fused_replacement": replacement})


def _become(new_class: type, cell: nn.Cell) -> Outcome:
    return Change(new_class.__name__, new_class)


def _same_call(description: str, fused: Any, cell: Any, **attributes: Any) -> Outcome:
    names = [list(inspect.signature(owner.construct).parameters) for owner in (fused, type(cell))]
    if names[0] != names[1]:
        return Skip("this version of its class takes other arguments")
    return Change(description, graft(fused, cell), attributes)


def _attention(fused: Any, cell: Any, description: str = "attention") -> Outcome:
    if fault := fused._fused_fault(cell):
        return Skip(f"{fault}. By hand: {BY_HAND[ATTENTION]}")
    return _same_call(description, fused, cell)


def _through_interface(cell: nn.Cell) -> Outcome:
    if fault := interface.fault_of(cell):
        return Skip(fault)
    description = "attention, through mindone's AttentionInterface, in eager calls"
    return Change(description, graft(interface.ThroughInterface, cell), {"_fused_agrees": {}})


def _like_llama(family: str) -> dict[str, Rule]:
    rules: dict[str, Callable[[Any], Rule]] = {
        "RMSNorm": lambda fused: partial(_same_call, "RMSNorm", fused),
        "MLP": lambda fused: partial(_same_call, "gated activation", fused),
        "Attention": lambda fused: partial(_attention, fused, description="rotary and attention"),
        "DecoderLayer": lambda fused: partial(_same_call, "residual and RMSNorm", fused),
    }
    module = f"mindone.transformers.models.{family.lower()}.modeling_{family.lower()}"
    return {
        f"{module}.{family}{part}": rule(getattr(llama, family + part))
        for part, rule in rules.items()
    }


_BERT = "mindone.transformers.models.bert.modeling_bert"
_GPT2 = "mindone.transformers.models.gpt2.modeling_gpt2"
# By name, so that no other library is imported.
_RULES: dict[str, Rule] = {
    class_name(nn.LayerNorm): partial(_become, fused_nn.LayerNorm),
    class_name(nn.MultiheadAttention): partial(_become, fused_nn.MultiheadAttention),
    class_name(nn.TransformerEncoderLayer): partial(_become, fused_nn.TransformerEncoderLayer),
    class_name(nn.GELU): partial(_same_call, "GELU", _grafts.StockGELU),
    class_name(mint.nn.GELU): partial(_same_call, "GELU", _grafts.MintGELU),
    class_name(mint.nn.LayerNorm): partial(_same_call, "LayerNorm", _grafts.MintLayerNorm),
    "mindcv.models.vit.Attention": partial(_attention, _known_attention.MindcvViT),
    "mindcv.models.swintransformer.WindowAttention": partial(
        _attention, _known_attention.MindcvSwin
    ),
    f"{_BERT}.BertSelfAttention": partial(_attention, _known_attention.MindoneBert),
    f"{_BERT}.BertSdpaSelfAttention": partial(_attention, _known_attention.MindoneBert),
    f"{_BERT}.BertIntermediate": partial(_same_call, "Dense and activation", bert.Intermediate),
    f"{_BERT}.BertSelfOutput": partial(_same_call, "residual and LayerNorm", bert.Output),
    f"{_BERT}.BertOutput": partial(_same_call, "residual and LayerNorm", bert.Output),
    f"{_GPT2}.GPT2Attention": partial(_attention, gpt2.Attention),
    f"{ACTIVATIONS}.NewGELUActivation": partial(_same_call, "GELU", gpt2.NewGELU),
    **_like_llama("Llama"),
    **_like_llama("Qwen2"),
}
_TWINNED = (nn.LayerNorm, nn.GELU, nn.MultiheadAttention, nn.TransformerEncoderLayer)
_WITHOUT_CPU_KERNEL = (mint.nn.GELU, mint.nn.LayerNorm, mint.nn.functional.gelu)
_FUSED_ON_ASCEND = (*_WITHOUT_CPU_KERNEL, nn.LayerNorm, nn.GELU, ms.ops.GeLU)


def if_faster(change: Outcome, stock: Any) -> Outcome:
    """Our fallbacks beat neither MindSpore's own fused ops nor its plain chains."""
    if isinstance(change, Skip):
        return change
    if is_on_ascend() and takes_vendors():
        reason = 'it is the vendor\'s fused op, which "auto" would call too. "native" takes ours'
        return Skip(reason) if stock in _FUSED_ON_ASCEND else change
    cause = why_no_kernels()
    if cause is None or (is_on_cpu() and stock in _WITHOUT_CPU_KERNEL):
        return change
    return Skip(f"it would be no faster, since {cause}")


def _for_class(cell: nn.Cell) -> Outcome | None:
    kind: Any = type(cell)
    if isinstance(cell, Fused) or kind.__module__.startswith("mindspore_fused."):
        return None
    bases = [base for base in kind.__mro__ if base in _builders or class_name(base) in _RULES]
    if bases and has_own_construct(cell):
        return Skip("it has a construct of its own")
    if kind in _builders:
        return _registered(cell)
    if class_name(kind) in _RULES:
        return if_faster(_RULES[class_name(kind)](cell), kind)
    if interface.family_of(kind):
        return if_faster(_through_interface(cell), kind)
    if bases:
        cure = (
            f"subclass msf.nn.{bases[0].__name__}"
            if bases[0] in _TWINNED
            else "use register_fusion"
        )
        return Skip(
            f"a subclass of {bases[0].__name__} may compute something else. By hand: {cure}"
        )
    return None


def _for_function(name: str, held: Any) -> Outcome | None:
    function, form = held, "none"
    if type(held) is partial and not held.args and set(held.keywords) <= {"approximate"}:
        function, form = held.func, held.keywords.get("approximate", "none")
    elif type(held) is ms.ops.GeLU:
        function, form = ms.ops.gelu, "tanh"
    if function is not ms.ops.gelu and function is not mint.nn.functional.gelu:
        return None
    if form not in ("none", "tanh"):
        return None
    stock = ms.ops.GeLU if form == "tanh" and function is ms.ops.gelu else function
    ours = _grafts.tanh_gelu if form == "tanh" else _grafts.gelu
    return if_faster(Change("GELU", None, {name: ours}), stock)


def changes_for(cell: nn.Cell) -> Iterator[tuple[str, Outcome]]:
    """For the cell itself, under the name "", and then for the functions that it holds."""
    if outcome := _for_class(cell):
        yield "", outcome
    for name, change in (("inputs", inputs.change_for(cell)), ("loss", losses.change_for(cell))):
        if change:
            yield name, if_faster(change, type(cell))
    # An encoder layer reads its activation to learn which one to fuse.
    for name, held in (
        [] if isinstance(cell, nn.TransformerEncoderLayer) else list(vars(cell).items())
    ):
        if outcome := _for_function(name, held):
            yield name, outcome
