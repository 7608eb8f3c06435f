"""What MindSpore's own ops can do on the current device."""

from __future__ import annotations

from mindspore_fused._runtime.devices import current_device
from mindspore_fused._runtime.staging import is_eager, staged


def has_bfloat16() -> bool:
    """The GPU plugin moves it to and from the host, but cannot cast, fill, add or assign it."""
    return current_device() != "GPU"


def has_copy_in_place() -> bool:
    """`Tensor.copy_`."""
    return current_device() != "GPU"


@staged
def has_leaky_sum() -> bool:
    """On a GPU each eager `Tensor.sum` waits for the stream, and keeps 2.5 kB of its memory."""
    return is_eager() and current_device() == "GPU"
