"""Whether an eager update would reach its targets, and nothing else.

`set_data` and `load_param_into_net` leave a Parameter in the memory of their source. So it may be a
view, be read-only, or be one with another Parameter. csrc/core/aliasing.h guards compiled calls.
"""

from __future__ import annotations

import ctypes
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor

from mindspore_fused._runtime.amp import without_amp
from mindspore_fused._runtime.kernel import Kernel
from mindspore_fused._runtime.private_apis import address_of, is_strided_or_offset

OWN_MEMORY = "Give it its own: p.set_data(p.copy())"

_ASSIGNED_EVERYWHERE = (ms.float32, ms.float16, ms.int32, ms.int64)  # A GPU cannot assign bfloat16.


def addresses(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(address_of, tensors)


class Extent(NamedTuple):
    begin: int
    end: int


def extent(tensor: Tensor) -> Extent:
    """Exact unless the tensor is strided. It is empty if the tensor has no memory yet."""
    begin = tensor.data_ptr() if tensor.size else 0
    return Extent(begin, begin and begin + tensor.nbytes)


class Extents:
    """Finds the one that a piece of memory overlaps, among extents that are apart."""

    def __init__(self) -> None:
        self._ends: list[int] = []
        self._entries: list[tuple[Extent, Any]] = []

    def add(self, own: Extent, label: Any) -> None:
        if own.begin:
            place = bisect_right(self._ends, own.begin)
            self._ends.insert(place, own.end)
            self._entries.insert(place, (own, label))

    def overlapping(self, other: Extent) -> tuple[Extent, Any] | None:
        place = bisect_right(self._ends, other.begin)
        is_hit = place < len(self._ends) and self._entries[place][0].begin < other.end
        return self._entries[place] if is_hit else None


def why_unwritable(tensor: Tensor) -> str | None:
    """Why an eager op of MindSpore's cannot write to it, if it cannot."""
    if tensor.size == 0:
        return None
    if is_strided_or_offset(tensor) or _is_whole_view(tensor):
        return "is a view of other memory"
    return "is in read-only memory" if _is_on_cpu() and _is_read_only(tensor.data_ptr()) else None


def _is_on_cpu() -> bool:
    return bool(ms.get_current_device().device_target == "CPU")


def _is_whole_view(tensor: Tensor) -> bool:
    """As a reshape gives. No attribute tells one, but MindSpore treats it differently."""
    if _is_on_cpu():
        address = tensor.data_ptr()
        return bool(address and tensor.asnumpy().ctypes.data != address)  # It copies a view.
    if tensor.dtype not in _ASSIGNED_EVERYWHERE:
        return False
    if getattr(tensor, "_assigned_at", None) != tensor.data_ptr():
        try:
            without_amp(_assign_to_itself, tensor)
        except RuntimeError as error:
            if "view" in str(error):
                return True
            raise
        tensor._assigned_at = tensor.data_ptr()  # Once for each address, since it costs a copy.
    return False


def _assign_to_itself(tensor: Tensor) -> None:
    """Assign refuses a view. Asking for the address brings out the error, without a download."""
    ms.ops.assign(tensor, tensor).data_ptr()


def _is_read_only(address: int) -> bool:
    """Has the system put the byte at `address` back, which reports a fault rather than crashes."""
    if not address:
        return False
    byte, (outlet, inlet) = ctypes.c_char.from_address(address), os.pipe()
    try:
        os.write(inlet, byte.value)
        os.readv(outlet, [byte])
    except OSError:
        return True
    finally:
        os.close(outlet)
        os.close(inlet)
    return False


def require_writable(kernel: Kernel, tensors: Sequence[Tensor]) -> None:
    """`tensors` are those of the kernel's lists, in its order."""
    slots, written = kernel.list_slots.values(), Extents()
    for slot, tensor in sorted(zip(slots, tensors), key=lambda p: not p[0].argument.is_updated):
        if slot.argument.is_updated and (fault := why_unwritable(tensor)):
            raise _refusal(slot.name, slot.member, fault)
        if not tensor.is_contiguous():  # A source, which is copied before it is read.
            continue
        own = extent(tensor)
        if hit := written.overlapping(own):
            theirs, target = hit
            if slot.argument.is_updated or (theirs, target.member) != (own, slot.member):
                fault = f"shares memory with {slot.name}[{slot.member}]"
                raise _refusal(target.name, target.member, fault)
        elif slot.argument.is_updated:
            written.add(own, slot)


def _refusal(name: str, index: int, fault: str) -> ValueError:
    return ValueError(f"{name}[{index}] is updated in place, but {fault}. {OWN_MEMORY}")
