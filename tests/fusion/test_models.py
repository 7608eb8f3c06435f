"""`fuse` on models that others wrote."""

import re
import sys

import mindspore as ms
import numpy as np
import pytest

import mindspore_fused as msf
from tests.backends import BEST_CPU
from tests.fusion.converted_attention import MASK, X
from tests.fusion.edits import assert_alike, assert_twins_agree
from tests.numeric import assert_all_close, assert_close, exact, normal
from tests.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mindone")]


def test_minilm_example():
    report = run(sys.executable, "examples/minilm.py", MINDSPORE_FUSED_BACKEND="native").stdout
    # Inputs, 13 LayerNorms and the pooler's Linear. In each of 6 layers a GELU, an attention,
    # 6 Linears and the 3 Cells around those.
    assert "81 fused, 0 skipped" in report
    differences = re.findall(r"Largest difference .*: (.*)", report)
    assert [float(difference) < 1e-4 for difference in differences] == [True, True]


def test_vit_logits_and_gradients(mode):
    from mindcv.models.vit import VisionTransformer

    ms.set_seed(0)
    model = VisionTransformer(patch_size=32, depth=2, num_classes=10)  # Two layers of ViT-B/32.
    rng = np.random.default_rng(0)
    image, pull = normal(rng, (2, 3, 224, 224)), normal(rng, (2, 10))
    step = ms.ops.GradOperation(get_by_list=True, sens_param=True)
    weights = ms.ParameterTuple(model.trainable_params())
    logits, grads = exact(model(image)), exact(step(model, weights)(image, pull))
    report = msf.fuse(model)
    norms, gelus, attentions, layers = 5, 2, 2, 9
    assert (len(report.fused), report.skipped) == (norms + gelus + attentions + layers, {})
    with BEST_CPU.running(
        "LayerNorm", "GeluGrad", "DenseWeightGrad", "AttentionBSHD", "AttentionGradBSHD"
    ):
        assert_close(model(image), logits, arithmetic=2e-5)
        step = ms.ops.GradOperation(get_by_list=True, sens_param=True)
        assert_all_close(step(model, weights)(image, pull), grads, arithmetic=1e-4)


def test_swin_logits_and_gradients(mode):
    from mindcv.models.swintransformer import SwinTransformer

    ms.set_seed(0)
    sizes = {"image_size": 32, "embed_dim": 12, "window_size": 4, "num_classes": 10}
    model = SwinTransformer(depths=[2, 1], num_heads=[3, 2], **sizes)
    rng, weights = np.random.default_rng(0), ms.ParameterTuple(model.trainable_params())
    image, pull = normal(rng, (2, 3, 32, 32)), normal(rng, (2, 10))

    def results():
        step = ms.ops.GradOperation(get_by_list=True, sens_param=True)
        return [model(image), *step(model, weights)(image, pull)]

    want = exact(results())
    report = msf.fuse(model)
    assert (list(report.fused.values()).count("attention"), report.skipped) == (3, {})
    with BEST_CPU.running("AttentionBSHD", "AttentionGradBSHD", "AttentionBiasGradBSHD"):
        assert_alike(results(), want, 1e-4)


def vit_attention():
    from mindcv.models.vit import Attention

    return Attention(12, 3, attn_drop=0.0), {"x": X}


def swin_attention():
    from mindcv.models.swintransformer import WindowAttention

    rng = np.random.default_rng(0)
    call = {"x": normal(rng, (4, 4, 12)), "mask": normal(rng, (1, 2, 1, 4, 4))}
    return WindowAttention(12, (2, 2), 3), call


def bert_attention():
    from mindone.transformers.models.bert.modeling_bert import BertSelfAttention
    from transformers import BertConfig

    cell = BertSelfAttention(BertConfig(hidden_size=12, num_attention_heads=3))
    return cell, {"hidden_states": X, "attention_mask": MASK}


@pytest.mark.without_queues
@pytest.mark.parametrize("make", [vit_attention, swin_attention, bert_attention])
def test_random_edits(make):
    assert_twins_agree(make)


def test_attention_dropout_of_a_known_class():
    from mindcv.models.vit import Attention

    cell = Attention(12, 3, attn_drop=0.5)
    want = exact(cell(X))
    assert list(msf.fuse(cell, attention_dropout=False).dropout) == [""]
    with BEST_CPU.running("AttentionBSHD"):
        assert_close(cell.set_train()(X), want, arithmetic=2e-5)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_bert_attention_keeps_its_other_uses(implementation):
    from mindone.transformers.models.bert.modeling_bert import BertAttention
    from transformers import BertConfig

    config = BertConfig(hidden_size=12, num_attention_heads=3, attn_implementation=implementation)
    rng, cell = np.random.default_rng(0), BertAttention(config).self
    x, other, bias = normal(rng, (2, 5, 12)), normal(rng, (2, 7, 12)), normal(rng, (2, 1, 1, 5))
    calls = [{}, {"output_attentions": True}, {"encoder_hidden_states": other}]
    want = [exact(cell(x, bias, **options)) for options in calls]
    assert msf.fuse(cell).fused
    with BEST_CPU.running("AttentionBSHD"):
        for options, wanted in zip(calls, want):
            assert_all_close(cell(x, bias, **options), wanted, arithmetic=2e-5)
