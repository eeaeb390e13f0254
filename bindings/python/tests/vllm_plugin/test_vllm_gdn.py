"""The recurrent state of Qwen3.5 and Qwen3-Next, whose matrices a CPU holds transposed."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from caches import RELEASE, Full
from hand_offs import GDN, GDN_STATE, GPU, hand_off, hybrid_is_right, metrics
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from kvpack.vllm import describe

FP16 = {"dtype": "float16"}
pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops._C, "fused_sigmoid_gating_delta_rule_update_cpu"),
    reason="vLLM's build for this CPU has no GDN op",
)


def test_vllms_op_holds_the_matrices_transposed():
    """A GPU's kernels index them by value channel, then key channel."""
    assert describe._order_of_the_cpu_op() == "transposed"
    assert hasattr(qwen_gdn_linear_attn, describe._GDN_LAYER)


def test_vllm_never_gives_that_op_an_fp16_model(monkeypatch):
    layer, metadata = mock.Mock(prefix="gdn"), mock.Mock(gdn_attention.GDNAttentionMetadata)
    context = mock.Mock(no_compile_layers={"gdn": layer}, attn_metadata={"gdn": metadata})
    metadata.num_actual_tokens, tensors = 1, [torch.zeros(1, dtype=torch.float16)] * 4
    monkeypatch.setattr(gdn_attention, "get_forward_context", lambda: context)
    monkeypatch.setattr(gdn_attention, "HAS_TRITON", True, raising=False)
    if RELEASE < (0, 33):
        with pytest.raises(AssertionError, match="requires BF16"):
            gdn_attention.cpu_gdn_attention_core(*tensors, "gdn")
    else:
        gdn_attention.cpu_gdn_attention_core(*tensors, "gdn")
        layer._forward_core.assert_called_once()  # as on a GPU


def test_a_gpus_state_is_transposed_and_a_cpus_is_not(node, log):
    gpu, cpu, decoder = node(**GPU, **GDN), node(**GDN), node(**GDN)
    for source, layout, num_tokens in [(gpu, "plain", 30), (cpu, "native", 65), (gpu, "plain", 200)]:
        layers = hand_off(source, decoder, layout, num_tokens)
        assert hybrid_is_right(decoder, layers, num_tokens, is_transposed=True)
    assert log.text.count("of 64; recurrent state transposed") == 1
    # Five blocks of attention and two states, in three layers each. The CPU's one block is full.
    assert metrics(decoder)["kvpack_converted_bytes_total"] == 3 * (5 * 32768 + 2 * 2048)


@pytest.mark.parametrize(("theirs", "ours"), [(1, 2), (2, 1), (2, 2), (4, 1)])
def test_other_tensor_parallel_degrees(node, theirs, ours):
    source, decoder = node(**GPU, **GDN, ranks=theirs), node(**GDN, ranks=ours)
    assert hybrid_is_right(decoder, hand_off(source, decoder, "plain", 200), 200, is_transposed=True)


@pytest.mark.parametrize(("peer", "layout"), [(GPU, "plain"), ({}, "native")], ids=["gpu", "cpu"])
def test_an_fp16_model_holds_the_gpus_order(node, peer, layout):
    decoder = node(**GDN, **FP16)
    assert hybrid_is_right(decoder, hand_off(node(**peer, **GDN, **FP16), decoder, layout), 97)


def test_so_does_a_release_whose_op_has_changed(node, monkeypatch):
    gpu, older = node(**GPU, **GDN), node(**GDN)
    monkeypatch.setattr(describe, "_order_of_the_cpu_op", lambda: "plain")
    decoder = node(**GDN)
    assert hybrid_is_right(decoder, hand_off(gpu, decoder, "plain"), 97)
    assert hybrid_is_right(decoder, hand_off(older, decoder, "native"), 97)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "change", [{"more": ((4, 8),)}, {"layer": "KimiGatedDeltaNetAttention"}], ids=["replay", "other-kernels"]
)
def test_a_page_that_holds_anything_unknown_is_refused(node, log, change, dtype):
    layers = GDN | {"groups": [replace(GDN_STATE, **change), Full()], "dtype": dtype}
    decoder = node(**layers)
    assert hand_off(node(**GPU, **layers), decoder, "plain") is None
    assert "kvpack cannot turn its recurrent state" in log.text
    assert hand_off(node(**layers), decoder, "native")


def test_a_device_with_kernels_of_its_own_is_refused_unless_its_order_is_stated(node, log):
    decoder, xpu = node(**GDN), GPU | GDN | {"device": "xpu"}
    assert hand_off(node(**xpu), decoder, "plain") is None
    assert "from the xpu order into the transposed" in log.text
    layers = hand_off(node(**xpu, kvpack_plain_backends=["GDN_ATTN"]), decoder, "plain")
    assert hybrid_is_right(decoder, layers, 97, is_transposed=True)


def test_an_op_that_cannot_be_asked_is_not_guessed(node, monkeypatch, log):
    monkeypatch.setattr(describe, "_order_of_the_cpu_op", lambda: None)
    assert hand_off(node(**GPU, **GDN), node(**GDN), "plain") is None
    assert "kvpack cannot turn its recurrent state" in log.text
