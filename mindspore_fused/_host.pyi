from collections.abc import Sequence

class Block:
    def __init__(self, size: int) -> None: ...

def instruction_sets() -> list[str]: ...
def launch(
    entry: int,
    args: tuple[object, ...],
    dtype_names: dict[object, str],
    readers: tuple[object, ...],
) -> int | None: ...
def output_shapes(
    infer: int, several: bool, shapes: Sequence[Sequence[int]]
) -> list[list[int]]: ...
