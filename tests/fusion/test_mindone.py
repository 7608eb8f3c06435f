"""`fuse` on mindone's families. Small random models, beside PyTorch's in float64."""

import copy
import inspect
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion.edits import assert_alike, assert_twins_agree, doubled
from tests.numeric import assert_close, exact, normal

# In one process, because mindone takes long to import.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mindone"), pytest.mark.without_queues]

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
WIDE = {**SIZES, "intermediate_size": 40}
GROUPED = {**WIDE, "num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
CONFIGS = {
    "LlamaForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED,
    "MistralForCausalLM": {**GROUPED, "sliding_window": None, "head_dim": 6},
    "Gemma2ForCausalLM": {**GROUPED, "head_dim": 6, "attn_logit_softcapping": 50.0},
    "Starcoder2ForCausalLM": GROUPED,
    "RobertaForSequenceClassification": WIDE,
    "GPT2LMHeadModel": {**SIZES, "scale_attn_by_inverse_layer_idx": True},
    "BertForNextSentencePrediction": WIDE,
    "BertForMaskedLM": WIDE,
    "ViTForImageClassification": {**WIDE, "image_size": 8, "patch_size": 4},
}
IDS = np.random.default_rng(0).integers(1, 50, (2, 7))
MASK = np.int64(np.arange(7) < [[7], [4]])
TEXT = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}
PIXELS = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)
BATCHES = {
    "BertForNextSentencePrediction": {**TEXT, "labels": np.int32([1, 0])},
    "ViTForImageClassification": {"pixel_values": PIXELS},
}
LLAMA_KERNELS = "RmsNormGrad ResidualRmsNorm GatedActivationGrad Rotary CrossEntropyGrad"
KERNELS = {
    "LlamaForCausalLM": LLAMA_KERNELS,
    "Qwen2ForCausalLM": LLAMA_KERNELS,
    "MistralForCausalLM": "RmsNormGrad CrossEntropyGrad",
    "GPT2LMHeadModel": "GeluGrad LayerNorm CrossEntropyGrad",
    "BertForNextSentencePrediction": "ActivatedDense ResidualLayerNorm",
    "BertForMaskedLM": "CrossEntropyGrad",
    "ViTForImageClassification": "GeluGrad LayerNorm",
}
_STOCK_NAMES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}


@pytest.fixture(autouse=True)
def stand_ins():
    handle = msf.add_missing_cpu_ops()
    yield handle
    handle.undo()


@pytest.fixture(autouse=True)
def vit_that_builds(monkeypatch):
    from mindone.transformers import ViTPreTrainedModel

    monkeypatch.setattr(ViTPreTrainedModel, "_init_weights", lambda *_: None)


def torch_name(name):
    owner, _, last = name.rpartition(".")
    return f"{owner}.{_STOCK_NAMES.get(last, last)}"


def weights_of(model):
    """mindone's BERT leaves the bias of its predictions out."""
    named = model.parameters_and_names()
    return {path: p for path, p in named if p.requires_grad and path != "cls.predictions.bias"}


def twins(name, **settings):
    import mindone.transformers
    import torch
    import transformers

    kind = getattr(transformers, name)
    settings = {"attn_implementation": "eager", **CONFIGS[name], **settings}
    configs = [kind.config_class(**settings) for _ in range(2)]
    ours, theirs = getattr(mindone.transformers, name)(configs[0]), kind(configs[1]).eval()
    rng = np.random.default_rng(0)
    for path, weight in weights_of(ours).items():
        values = np.float32(rng.normal(0, 0.3, weight.shape))
        weight.set_data(Tensor(values))
        theirs.get_parameter(torch_name(path)).data.copy_(torch.tensor(values))
    return ours.set_train(False), theirs.double()


def tensors(batch):
    return {name: Tensor(values) for name, values in batch.items()}


def loss_of(out):
    """mindone's ViT cannot compute one."""
    return (out.logits**2).mean() if out.loss is None else out.loss


def results(model, batch):
    def loss_and_logits():
        out = model(**tensors(batch), return_dict=True)
        return loss_of(out), out.logits

    weights = list(weights_of(model).values())
    outputs, grads = ms.value_and_grad(loss_and_logits, None, weights, has_aux=True)()
    return [*outputs, *grads]


def pytorchs(theirs, ours, batch):
    import torch

    given = {name: torch.tensor(v) for name, v in batch.items()}
    out = theirs(**{n: v.double() if v.is_floating_point() else v.long() for n, v in given.items()})
    loss_of(out).backward()
    grads = [theirs.get_parameter(torch_name(path)).grad for path in weights_of(ours)]
    return [t.detach().numpy() for t in (loss_of(out), out.logits, *grads)]


@pytest.mark.with_queues
@pytest.mark.parametrize("name", KERNELS)
def test_loss_logits_and_gradients(name):
    (ours, theirs), batch = twins(name), BATCHES.get(name, TEXT)
    kind, saved = type(ours), ours.config.to_json_string()
    report = msf.fuse(ours)
    assert (report.skipped, report.will_fail) == ({}, {})
    layout = "BHSD" if "Mistral" in name else "BSHD"  # Its own rotary leaves the heads first.
    with BEST_CPU.running(f"AttentionGrad{layout}", *KERNELS[name].split()):
        assert_alike(results(ours, batch), pytorchs(theirs, ours, batch), 1e-4)
    assert (type(ours), ours.config.to_json_string()) == (kind, saved)
    assert "labels" in inspect.signature(ours.construct).parameters
    assert not msf.fuse(ours).fused


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen2ForCausalLM", "GPT2LMHeadModel"])
def test_a_cache_gives_the_logits_of_the_whole_text(name):
    ours, theirs = twins(name)
    want = pytorchs(theirs, ours, {"input_ids": IDS, "labels": IDS})[1]
    msf.fuse(ours)
    cache = None
    with BEST_CPU.running("AttentionBHSD"):
        for start, end in [(0, 3), (3, 4), (4, 7)]:
            out = ours(
                Tensor(IDS[:, start:end]), past_key_values=cache, use_cache=True, return_dict=True
            )
            cache = out.past_key_values
            assert_close(out.logits, want[:, start:end], arithmetic=2e-5)


LEFT_PADDED = {**TEXT, "attention_mask": MASK[:, ::-1].copy()}
NOT_CAUSAL = {**TEXT, "attention_mask": np.float32(np.random.default_rng(0).random((2, 1, 7, 9)))}


@pytest.mark.parametrize("batch", [LEFT_PADDED, NOT_CAUSAL], ids=["left padded", "not causal"])
def test_any_mask_means_what_it_meant(batch):
    ours, _ = twins("LlamaForCausalLM")
    want = exact(results(ours, batch))
    msf.fuse(ours)
    with BEST_CPU.running("AttentionGradBSHD"):
        # A padded query's scores are added to -65,504, which leaves them eight bits.
        assert_alike(results(ours, batch), want, 1e-2 if batch is LEFT_PADDED else 1e-4)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_masks_and_tables_made_of_arguments_cost_no_gradient(name):
    model, _ = twins(name)
    msf.fuse(model)
    step = ms.grad(lambda *args: model(*args, labels=args[0])[0], None, model.trainable_params())
    unwanted = ("AttentionBiasGradBSHD", "RotaryTableGrad")
    before = list(map(BEST_CPU.backend.launches, unwanted))
    with BEST_CPU.running("AttentionGradBSHD"):
        exact(step(Tensor(IDS), Tensor(MASK)))
    assert list(map(BEST_CPU.backend.launches, unwanted)) == before


def test_a_mask_that_is_learned_gets_its_gradient():
    model, _ = twins("LlamaForCausalLM")
    ids, causal = Tensor(IDS), Tensor(np.triu(np.full((1, 1, 7, 7), -1e9, np.float32), 1))

    def gradient():
        return ms.grad(lambda mask: model(ids, mask * 1, labels=ids)[0])(causal)

    want = exact(gradient())
    msf.fuse(model)
    assert_alike([gradient()], [want], 1e-4)


@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "GPT2LMHeadModel", "MistralForCausalLM"])
def test_copies_and_undo(name):
    ours, _ = twins(name)
    members = [(type(cell), set(vars(cell))) for _, cell in ours.cells_and_names()]
    report = msf.fuse(ours, example_inputs=Tensor(IDS))
    twin, want = copy.deepcopy(ours), exact(results(ours, TEXT))
    ours.lm_head.weight.set_data(ours.lm_head.weight * 0)
    with BEST_CPU.running("ReducedCrossEntropy"):
        assert_alike(results(twin, TEXT), want, 1e-6)
    report.undo()
    for (kind, names), (_, cell) in zip(members, ours.cells_and_names()):
        added = {name for name in set(vars(cell)) - names if "fused" in name or "loss" in name}
        assert (type(cell), added, "construct" in vars(cell)) == (kind, set(), False)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("Starcoder2ForCausalLM", "AttentionBHSD"), ("RobertaForSequenceClassification", "LayerNorm")],
)
def test_other_families_keep_their_results(name, kernel):
    """One passes its mask by keyword. The other names a dict that builds what it is asked."""
    model, _ = twins(name)
    want = exact(model(Tensor(IDS), Tensor(MASK))[0])
    msf.fuse(model)
    with BEST_CPU.running(kernel):
        assert_close(model(Tensor(IDS), Tensor(MASK))[0], want, arithmetic=2e-5)


def test_the_interface_serves_that_model_alone():
    ours, _ = twins("MistralForCausalLM")
    other = type(ours)(ours.config)
    report = msf.fuse(ours)
    assert "AttentionInterface" in report.fused["model.layers.0.self_attn"]
    launches = BEST_CPU.backend.launches
    counts = []
    for model in (ours, other):
        before = launches("AttentionBSHD") + launches("AttentionBHSD")
        model(Tensor(IDS))
        counts.append(launches("AttentionBSHD") + launches("AttentionBHSD") - before)
    assert counts == [2, 0]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_what_a_family_adds_to_attention_is_kept(implementation):
    """ViT's own function multiplies the weights by its mask, and gives them out."""
    ours, _ = twins("ViTForImageClassification", attn_implementation=implementation)
    calls = [{}, {"head_mask": Tensor([1.0, 0, 1, 1])}, {"output_attentions": True}]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        want = [ours(Tensor(PIXELS), **call) for call in calls]
        msf.fuse(ours)
        with BEST_CPU.running("AttentionBSHD"):
            got = [ours(Tensor(PIXELS), **call) for call in calls]
    assert_alike([out.logits for out in got], exact([out.logits for out in want]), 1e-4)
    if implementation == "eager":
        assert_alike(got[2].attentions, exact(want[2].attentions), 1e-4)


def test_capped_scores_keep_their_own_function():
    ours, _ = twins("Gemma2ForCausalLM", attn_implementation="eager")
    want = exact(ours(Tensor(IDS))[0])
    msf.fuse(ours)
    with pytest.warns(UserWarning, match="Gemma2Attention keeps its own attention function"):
        assert_close(ours(Tensor(IDS))[0], want, arithmetic=1e-4)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "Gemma2ForCausalLM"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_kept", [True, False])
def test_attention_dropout(name, is_kept):
    ours, _ = twins(name, attention_dropout=0.5)
    want = exact(ours(Tensor(IDS))[0])
    assert len(msf.fuse(ours, attention_dropout=is_kept).dropout) == 2
    got = exact(ours.set_train()(Tensor(IDS))[0])
    assert (np.abs(got - want).max() > 1e-3) == is_kept


def llama_layer():
    layer = twins("LlamaForCausalLM")[0].model.layers[0]
    rng = np.random.default_rng(0)
    tables = (normal(rng, (1, 5, 6)), normal(rng, (1, 5, 6)))
    x, mask = normal(rng, (2, 5, 24)), normal(rng, (2, 1, 5, 6))
    return layer, {"hidden_states": x, "attention_mask": mask, "position_embeddings": tables}


def test_a_layer_compiles_and_recomputes(mode):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    layer, call = llama_layer()
    x, mask, tables = call.values()

    def run(x):
        return layer(x, mask, position_embeddings=tables)

    want = exact(ms.value_and_grad(run)(x))
    msf.fuse(layer)
    layer.mlp.recompute()
    ms.set_context(mode=mode)
    with BEST_CPU.running("AttentionGradBSHD", *LLAMA_KERNELS.split()[:-1]):
        assert_alike(ms.value_and_grad(run)(x), want, 1e-4)


@pytest.mark.parametrize("part", ["post_attention_layernorm", "mlp.act_fn", "self_attn.k_proj"])
def test_hooks_run(part):
    (stock, call), (fused, _) = llama_layer(), llama_layer()
    msf.fuse(fused)
    for layer in (stock, fused):
        layer.get_sub_cell(part).register_forward_hook(doubled)
    assert_alike([fused(**call)], [exact(stock(**call))], 1e-4)


def bert_output():
    rng, layer = np.random.default_rng(0), twins("BertForMaskedLM")[0].bert.encoder.layer[0]
    return layer.output, {
        "hidden_states": normal(rng, (2, 40)),
        "input_tensor": normal(rng, (2, 24)),
    }


def test_random_edits():
    assert_twins_agree(bert_output)


@pytest.mark.with_queues
def test_the_report_names_the_cure(stand_ins):
    ours, _ = twins("LlamaForCausalLM")
    stand_ins.undo()
    with pytest.raises(ValueError, match="add_missing_cpu_ops"):
        msf.fuse(ours, example_inputs=Tensor(IDS))
    report = msf.fuse(ours)
    assert list(report.will_fail) == ["", "model", "model.embed_tokens"]
    assert "will fail in 1 EmbeddingExt: mint's Embedding has no CPU kernel. Call msf.add_" in str(
        report
    )


@pytest.mark.with_queues
def test_the_report_knows_that_bfloat16_will_fail():
    model, _ = twins("LlamaForCausalLM")
    assert "compute_dtype=ms.bfloat16" in msf.fuse(model.to(ms.bfloat16)).will_fail[""]
