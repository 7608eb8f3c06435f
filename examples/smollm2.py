"""Teaches SmolLM2 a few facts on CPU, and asks it about one before and after.

Needs `pip install ".[models]"`, and downloads the model at its first run.
"""

from __future__ import annotations

import argparse
import contextlib
import io
from typing import Any

import mindspore as ms
import numpy as np
from mindone.transformers import AutoModelForCausalLM
from rich.progress import Progress
from transformers import AutoTokenizer

import mindspore_fused as msf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What does msf.fuse do?": "It puts fused kernels into a model that you already have.",
    "What does FusedOptimizer do?": "It clips, updates and averages the weights in one pass.",
}


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)


def training_batch(tokenizer: Any) -> dict[str, ms.Tensor]:
    prompts = [prompt_for(tokenizer, question) for question in FACTS]
    answers = [tokenizer.encode(answer + tokenizer.eos_token) for answer in FACTS.values()]
    texts = {"input_ids": [prompt + answer for prompt, answer in zip(prompts, answers)]}
    batch = tokenizer.pad(texts, padding_side="right", return_tensors="np")
    labels = np.where(batch["attention_mask"], batch["input_ids"], -100)
    for row, prompt in zip(labels, prompts):
        row[: len(prompt)] = -100  # Only the answers are learned.
    return {name: ms.Tensor(values) for name, values in {**batch, "labels": labels}.items()}


def fine_tune(model: Any, batch: dict[str, ms.Tensor], steps: int) -> None:
    adamw = ms.mint.optim.AdamW(model.trainable_params(), lr=1e-4)
    optimizer = msf.nn.FusedOptimizer(adamw, clip_norm=1.0)
    loss_and_grads = ms.value_and_grad(lambda: model(**batch)[0], None, optimizer.parameters)
    model.set_train()
    with Progress() as progress:
        bar = progress.add_task("Fine-tuning", total=steps)
        for _ in range(steps):
            loss, grads = loss_and_grads()
            optimizer(grads)
            progress.update(bar, advance=1, description=f"Fine-tuning, loss {loss.item():.3f}")
    model.set_train(False)


def answer(model: Any, tokenizer: Any, question: str) -> str:
    ids = ms.Tensor([prompt_for(tokenizer, question)])
    with contextlib.redirect_stdout(io.StringIO()):  # mindone prints a line for each token.
        tokens = model.generate(ids, attention_mask=ms.ops.ones_like(ids), max_new_tokens=24)
    return tokenizer.decode(tokens.asnumpy()[0, ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="steps of fine-tuning")
    steps = parser.parse_args().steps

    ms.runtime.launch_blocking()  # On CPU, this spares the waits for MindSpore's queue.
    msf.add_missing_cpu_ops()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME),
        AutoTokenizer.from_pretrained(NAME),
    )
    print(msf.fuse(model))

    question = next(iter(FACTS))
    print(f"{question}\nBefore: {answer(model, tokenizer, question)}")
    fine_tune(model, training_batch(tokenizer), steps)
    print(f"After: {answer(model, tokenizer, question)}")


if __name__ == "__main__":
    main()
