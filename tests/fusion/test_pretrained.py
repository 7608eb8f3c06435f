"""Pretrained models, loaded by name, after the two lines and no other patch."""

import sys

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mindone"), pytest.mark.without_queues]

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
TEXTS = [
    "The harbour was quiet, and the boats lay low in the water.",
    "A kernel reads its input once.",
    "Rain is expected in the north by the evening.",
    "She counted the steps twice, to be sure.",
]
ADAMW = {"lr": 1e-5, "eps": 1e-6, "weight_decay": 0.01}


@pytest.fixture(autouse=True)
def stand_ins():
    handle = msf.add_missing_cpu_ops()
    yield
    handle.undo()


def load(name, head):
    import mindone.transformers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    libraries = (mindone.transformers, transformers)
    ours, theirs = (getattr(m, f"AutoModelFor{head}").from_pretrained(name) for m in libraries)
    report = msf.fuse(ours)
    assert (report.skipped, report.will_fail) == ({}, {})
    return ours, theirs, tokenizer


def both(batch):
    import torch

    ours = {name: ms.Tensor(values) for name, values in batch.items()}
    return ours, {name: torch.tensor(values).long() for name, values in batch.items()}


@pytest.mark.parametrize(
    ("name", "head"), [(LLAMA, "CausalLM"), (GPT2, "CausalLM"), (BERT, "NextSentencePrediction")]
)
def test_follows_pytorch(name, head):
    """Without dropout, whose draws would differ."""
    import torch

    ours, theirs, tokenizer = load(name, head)
    batches = []
    for texts in (TEXTS[:2], TEXTS[2:]):
        batch = tokenizer(texts, padding=True, return_tensors="np")
        words = np.where(batch["attention_mask"], batch["input_ids"], -100)
        batches.append(both({**batch, "labels": words if head == "CausalLM" else np.int32([0, 1])}))
    got = ours(**batches[0][0], return_dict=True).logits.asnumpy()
    with torch.no_grad():
        assert np.abs(got - theirs(**batches[0][1]).logits.numpy()).max() < 2e-4

    if name == LLAMA:
        prompt, same = both(tokenizer(["The capital of France is"], return_tensors="np"))
        want = theirs.generate(**same, max_new_tokens=30, do_sample=False).tolist()
        with BEST_CPU.running("AttentionBHSD"):
            assert ours.generate(**prompt, max_new_tokens=30, do_sample=False).tolist() == want
        sampling = {"top_k": 1, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3}
        sampling |= {"do_sample": True, "max_new_tokens": 8}
        assert (
            ours.generate(**prompt, **sampling).tolist()
            == theirs.generate(**same, **sampling).tolist()
        )

    optimizer = msf.nn.FusedOptimizer(ms.mint.optim.AdamW(ours.trainable_params(), **ADAMW))
    adamw = torch.optim.AdamW(theirs.parameters(), fused=True, **ADAMW)
    loss_and_grads = ms.value_and_grad(
        lambda i: ours(**batches[i][0])[0], None, optimizer.parameters
    )
    losses = []
    with BEST_CPU.running("DenseWeightGrad"):
        for step in range(20):
            loss, grads = loss_and_grads(step % 2)
            optimizer(grads)
            wanted = theirs(**batches[step % 2][1]).loss
            wanted.backward()
            adamw.step()
            adamw.zero_grad()
            losses.append((loss.item(), wanted.item()))
    got, want = np.transpose(losses)
    print("largest difference", np.abs(got - want).max(), want)
    np.testing.assert_allclose(got, want, atol=1e-3)
    assert want[-2] < 0.8 * want[0]


def test_example_learns_its_answer():
    printed = run(sys.executable, "examples/smollm2.py", MINDSPORE_FUSED_BACKEND="native").stdout
    fact = "It puts fused kernels into a model that you already have."
    assert f"Before: {fact}" not in printed
    assert f"After: {fact}" in printed
    assert "100%" in printed
