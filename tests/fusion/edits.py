"""What users do to a Cell after building it, done alike to a stock and a fused twin."""

import copy
import pickle

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import mindspore_fused as msf
from mindspore_fused._runtime import without_amp
from tests.numeric import exact, normal, randomized

_GIVEN_BY_MINDSPORE = set(vars(nn.Cell().to_float(ms.float16)))
_OTHER_OPS = {
    "Add": ops.Sub,
    "Mul": ops.Add,
    "Div": ops.Mul,
    "Sqrt": ops.Square,
    "Erf": ops.Tanh,
    "Softmax": lambda: ops.Softmax(-2),
    "LayerNorm": lambda: ops.LayerNorm(-1, -1, 0.3),
    "BatchMatMul": lambda: halved_product,
}


def assert_alike(got, want, tolerance):
    """Against the largest of them: a key's bias has a gradient of rounding errors alone."""
    assert [tuple(t.shape) for t in got] == [t.shape for t in want]
    floor = max(np.abs(t).max() for t in want) / 10
    for tensor, wanted in zip(got, want):
        assert np.abs(exact(tensor) - wanted).max() <= tolerance * max(np.abs(wanted).max(), floor)


def halved_product(a, b):
    return ops.matmul(a, b if a.shape[-1] == b.shape[-2] else b.swapaxes(-1, -2)) / 2


def doubled(cell, inputs, output):
    return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2


class Wrapper(nn.Cell):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def construct(self, *args, **kwargs):
        return doubled(None, None, self.inner(*args, **kwargs))


def _changed(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return int(rng.choice([-2, 1, 2]))
    if isinstance(value, float):
        return value * 1.5 + 0.25
    if isinstance(value, Tensor):
        return value * 1.5 + 1
    if isinstance(value, ops.Primitive) and value.name in _OTHER_OPS:
        return _OTHER_OPS[value.name]()
    return {"none": "tanh", "tanh": "none"}.get(value) if isinstance(value, str) else None


def _edits(cell, rng):
    """Each that can be made to this one Cell, with its name."""
    for name, old in cell._params.items():
        if old is not None:
            yield (
                f"replace {name}",
                lambda n=name, p=old: setattr(cell, n, Parameter(normal(rng, p.shape), p.name)),
            )
            yield f"load {name}", lambda p=old: p.set_data(normal(rng, p.shape))
    members = {n: v for n, v in vars(cell).items() if n not in _GIVEN_BY_MINDSPORE}
    for name, old in cell._buffers.items():
        yield f"load {name}", lambda t=old: t.copy_(t * 2)
        yield f"replace {name}", lambda n=name, t=old: cell.register_buffer(n, t + 1)
    for name, old in sorted(members.items()):
        if not name.startswith("_") and _changed(old, np.random.default_rng(0)) is not None:
            yield f"set {name}", lambda n=name, v=old: setattr(cell, n, _changed(v, rng))
        if isinstance(old, Tensor):
            yield f"overwrite {name}", lambda t=old: t.copy_(t * 2)
    for name, child in cell.name_cells().items():
        if not name.isdigit():
            yield f"wrap {name}", lambda n=name, c=child: setattr(cell, n, Wrapper(c))
            yield (
                f"renew {name}",
                lambda n=name, c=child: setattr(cell, n, randomized(copy.deepcopy(c), rng)),
            )
    yield "hook", lambda: cell.register_forward_hook(doubled)


def _edit(root, seed):
    rng = np.random.default_rng(seed)
    edits = [
        (f"{path}: {name}", do)
        for path, cell in root.cells_and_names()
        for name, do in _edits(cell, rng)
    ]
    name, do = edits[rng.integers(len(edits))]
    do()
    return name


def _call(cell, args, by_keyword):
    # Stock's MultiheadAttention needs its first three by position.
    ahead = 3 if "query" in args else 0 if by_keyword else len(args)
    out = cell(*list(args.values())[:ahead], **dict(reversed(list(args.items())[ahead:])))
    return out[0] if isinstance(out, tuple) else out


def _results(cell, call, by_keyword):
    name = next(iter(call))

    def pulled(first):
        out = _call(cell, {**call, name: first}, by_keyword)
        return out * normal(np.random.default_rng(0), out.shape)

    out, (dx, dweights) = ms.value_and_grad(pulled, 0, cell.trainable_params())(call[name])
    return [out, dx, *dweights]


def beside_dense(report):
    """The names of what was fused, except the dense layers, which need no recognising."""
    return [name for name, kind in report.fused.items() if kind != "Dense"]


def _copied(stock, fused):
    """MindSpore cannot pickle a Cell that holds a Primitive."""
    if any(cell._primitives for _, cell in stock.cells_and_names()):
        return copy.deepcopy(stock), copy.deepcopy(fused)
    return pickle.loads(pickle.dumps(stock)), pickle.loads(pickle.dumps(fused))


def assert_twins_agree(make, tolerance=2e-4, rounds=8, **options):
    """Every round makes up to one edit before fusing, and two after it."""
    compared = 0
    for seed in range(rounds):
        (stock, call), (fused, _) = make(), make()
        for twin in (stock, fused):
            randomized(twin, np.random.default_rng(seed))
        story = []
        for step in ["edit"] * (seed % 4 == 3) + ["fuse", "edit", "copy", "edit"]:
            if step == "fuse":
                assert beside_dense(msf.fuse(fused, **options)) or story
            elif step == "copy":
                stock, fused = _copied(stock, fused)
            else:
                step = _edit(stock, [seed, len(story)])
                assert step == _edit(fused, [seed, len(story)])
            story.append(step)
            try:
                # An error under `to_float` or `grad` would leave those on for the whole process.
                without_amp(lambda cell, given: exact(_call(cell, given, False)), stock, call)
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                break  # The edit broke the stock Cell.
            want = exact(_results(stock, call, seed % 2))
            if not all(np.isfinite(array).all() for array in want):
                break
            print(seed, story)
            assert_alike(_results(fused, call, seed % 2), want, tolerance)
            compared += 1
    assert compared >= 2 * rounds
