"""Sentence embeddings from mindone's BERT after `fuse`, beside PyTorch's.

Needs `pip install ".[models]" torch`, and downloads the model at its first run.
"""

from __future__ import annotations

import mindspore as ms
import numpy as np
import torch
import transformers
from mindone.transformers import BertModel

import mindspore_fused as msf

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Kernels are fused.",
    "A batch is padded to its longest sentence, which is this one.",
    "Hi",
]


def pooled(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    summed = (hidden * mask[..., None]).sum(1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main() -> None:
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(
        SENTENCES, padding=True, return_tensors="np"
    )
    msf.add_missing_cpu_ops()
    model = BertModel.from_pretrained(NAME)
    print(msf.fuse(model))

    ours = model(**{name: ms.Tensor(values) for name, values in batch.items()})[0].asnumpy()
    with torch.no_grad():
        twin = transformers.BertModel.from_pretrained(NAME)
        theirs = twin(**{name: torch.tensor(values) for name, values in batch.items()})[0].numpy()
    mask = batch["attention_mask"]
    difference = np.abs(pooled(ours, mask) - pooled(theirs, mask)).max()
    print(f"Largest difference from PyTorch's token states: {np.abs(ours - theirs).max():.1e}")
    print(f"Largest difference from PyTorch's embeddings: {difference:.1e}")


if __name__ == "__main__":
    main()
