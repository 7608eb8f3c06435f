"""The `construct` that mindone's classes get. They are known by name, and nothing imports them."""

from mindspore import nn

from mindspore_fused.fusion._change import class_name

MODEL = "mindone.transformers.modeling_utils.PreTrainedModel"


def is_whole_model(cell: nn.Cell) -> bool:
    return any(class_name(base) == MODEL for base in type(cell).__mro__)
