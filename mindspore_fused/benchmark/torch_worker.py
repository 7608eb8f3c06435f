"""A workload on PyTorch. Runs as a script, so that no MindSpore thread shares its process."""

from __future__ import annotations

import pickle
import sys
import time
from typing import Any

import torch
from torch.nn import functional


def lars_update(weights: Any, grads: Any, velocities: Any, **s: float) -> None:
    weight_norms, grad_norms = (torch.stack(torch._foreach_norm(t)) for t in (weights, grads))
    divisors = grad_norms + s["weight_decay"] * weight_norms + 1e-5
    steps = torch._foreach_add(grads, weights, alpha=s["weight_decay"])
    torch._foreach_mul_(steps, (s["coefficient"] * weight_norms / divisors).tolist())
    torch._foreach_mul_(velocities, s["momentum"])
    torch._foreach_add_(velocities, steps)
    torch._foreach_add_(weights, velocities, alpha=-s["rate"])


def clip_by_global_norm(x: Any, **_: float) -> Any:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(x)).float())
    return torch._foreach_mul(x, 1 / max(norm.item(), 1))


def encoder_layer(x: Any, *w: Any, heads: int) -> Any:
    """Post-norm and batch first, with the weights in MindSpore's order."""
    qkv = functional.linear(x, *w[0:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
    x = OPS["layer_norm"](x + functional.linear(mixed, *w[2:4]), *w[8:10])
    hidden = functional.gelu(functional.linear(x, *w[4:6]))
    return OPS["layer_norm"](x + functional.linear(hidden, *w[6:8]), *w[10:12])


OPS: dict[str, Any] = {
    "ema_update": lambda shadows, x, **s: torch._foreach_lerp_(shadows, x, 1 - s["decay"]),
    "lars_update": lars_update,
    "encoder_layer": encoder_layer,
    "clip_by_global_norm": clip_by_global_norm,
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "residual_layer_norm": lambda x, residual, *affine: OPS["layer_norm"](x + residual, *affine),
    "gelu": functional.gelu,
    "bias_gelu": lambda x, bias, **options: functional.gelu(x + bias, **options),
    "attention": lambda q, k, v, causal=False: functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal
    ),
}


class Worker:
    def version(self, threads: int) -> str:
        torch.set_num_threads(threads)
        return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"

    def load(self, op: str, dtype: str, backward: bool, options: Any, sets: Any) -> None:
        def convert(values: Any) -> Any:
            if isinstance(values, list):
                return [convert(item) for item in values]
            return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=backward)

        self.op, self.backward, self.options = op, backward, options
        self.sets = [convert(sets[0])] * len(sets) if op.endswith("update") else convert(sets)

    def _call(self, args: Any) -> Any:
        if self.backward:
            out = OPS[self.op](*args[:-1], **self.options)
            return [out, *torch.autograd.grad(out, args[:-1], args[-1])]
        out = OPS[self.op](*args, **self.options)
        return args[0] if self.op.endswith("update") else [out] if torch.is_tensor(out) else out

    def first_results(self) -> Any:
        results = [self._call(args) for args in self.sets]
        return [t.detach().float().numpy() for t in results[0]]

    def seconds_per_call(self) -> float:
        start = time.perf_counter()
        results = [self._call(args) for args in self.sets]
        return (time.perf_counter() - start) / len(results)


if __name__ == "__main__":
    worker, replies, sys.stdout = Worker(), sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, args = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(worker, method)(*args)
        except Exception as error:
            reply = RuntimeError(str(error))
        pickle.dump(reply, replies)
        replies.flush()
