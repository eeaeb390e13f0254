"""kvpack's backend beside vLLM's own, on real attention layers."""

import logging
import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from nodes import unregistered
from vllm import config as configs
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends import cpu_attn, registry
from vllm.v1.kv_cache_interface import AttentionSpec

import kvpack
from kvpack.vllm import attention, register, report

BLOCKS, BLOCK_SIZE, HEADS, DIM = 24, 64, 2, 64
ENTRY = registry.AttentionBackendEnum.CPU_ATTN
HAS_FP8 = torch.cpu._is_avx512_supported()


@pytest.fixture
def layer_of(model):
    """Gives a layer with kvpack's backend, and its builder."""

    def make(dtype=torch.bfloat16, cache_dtype="auto", drafts=0, has_encoder=False, **options):
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(
                model, dtype=dtype, skip_tokenizer_init=True, enforce_eager=True
            ),
            cache_config=configs.CacheConfig(block_size=BLOCK_SIZE, cache_dtype=cache_dtype),
        )
        with configs.set_current_vllm_config(config):
            options |= {"cache_config": config.cache_config, "attn_backend": attention.Backend}
            layer = Attention(3 * HEADS, DIM, 0.1, HEADS, prefix="layers.0.attn", **options)
            config.speculative_config = SimpleNamespace(num_speculative_tokens=drafts) if drafts else None
            spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=HEADS, head_size=DIM, dtype=dtype)
            vars(config.model_config)["is_encoder_decoder"] = has_encoder
            return layer, attention.Builder(spec, [layer.layer_name], config, torch.device("cpu"))

    return make


def step(layer, builder, requests, causal=True):
    """Gives the output, vLLM's own, and the tokens that kvpack took. A request is (queries, length)."""
    queries, lengths = torch.tensor(requests, dtype=torch.int32).T.contiguous()
    tokens, is_fp8 = int(queries.sum()), layer.kv_cache_dtype != "auto"
    cache = torch.zeros(BLOCKS, HEADS, BLOCK_SIZE, 2 * DIM, dtype=torch.uint8 if is_fp8 else builder.dtype)
    slots = torch.arange(BLOCKS * BLOCK_SIZE)
    layer.impl.do_kv_cache_update(
        layer, *torch.randn(2, len(slots), HEADS, DIM).to(builder.dtype), cache, slots
    )
    batch = SimpleNamespace(
        num_reqs=len(requests),
        num_actual_tokens=tokens,
        max_query_len=int(queries.max()),
        max_seq_len=int(lengths.max()),
        query_start_loc=torch.cat([queries[:1] * 0, queries.cumsum(0).int()]),
        seq_lens=lengths,
        block_table_tensor=torch.randperm(BLOCKS).int().view(-1, 4)[: len(requests)],
        slot_mapping=slots[:tokens],
        causal=causal,
    )
    # The queries lie within a fused projection, and it is padded.
    query = torch.randn(tokens + 2, 5 * HEADS, DIM).to(builder.dtype)[:, : 3 * HEADS]
    ours, theirs = torch.zeros(2, *query.shape, dtype=builder.dtype)
    metadata = builder.build(0, batch)
    with mock.patch.object(kvpack, "attend", wraps=kvpack.attend) as attend:
        layer.impl.forward(layer, query, None, None, cache, metadata, output=ours)
    cpu_attn.CPUAttentionBackendImpl.forward(layer.impl, layer, query, None, None, cache, metadata, theirs)
    return ours, theirs, sum(int(call.kwargs["query_starts"][-1]) for call in attend.mock_calls)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"cache_dtype": "fp8"},
        {"cache_dtype": "fp8_e5m2", "dtype": torch.float16},
        {"per_layer_sliding_window": 70, "logits_soft_cap": 1.0},
        {"sinks": torch.arange(3 * HEADS).bfloat16()},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_decodes_are_kvpacks_and_prefills_are_vllms(layer_of, log, options):
    if "cache_dtype" in options and not HAS_FP8:
        pytest.skip("vLLM holds fp8 only with AVX-512")
    layer, builder = layer_of(drafts=2, **options)
    layer._k_scale_float, layer._v_scale_float = 0.75, 0.25
    assert "kvpack's attention decodes layers with 6 heads of 64 on 2" in log.text
    for requests, taken in [
        ([(1, 200), (1, 1), (1, 65)], 3),
        ([(1, 131), (3, 256), (40, 170), (1, 90)], 4),
        ([(100, 100)], 0),
    ]:
        ours, theirs, found = step(layer, builder, requests)
        assert found == taken
        torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
        assert theirs.abs().mean() > 0.02


def test_what_kvpack_does_not_cover_stays_with_vllm(layer_of, log):
    ours, theirs, taken = step(*layer_of(alibi_slopes=[0.1] * 3 * HEADS), [(1, 100)])
    assert taken == 0
    assert ours.equal(theirs)
    assert "ALiBi to vLLM's attention: kvpack does not cover those" in log.text
    assert step(*layer_of(drafts=2), [(3, 100)], causal=False)[2] == 0


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("attend", {"window": 10}, "their outputs differ"),
        ("attend", {"scale": 0.11}, "their outputs differ"),
        ("attend", {"sinks": None}, "their outputs differ"),
        ("attend", {"window": 0}, "the window is 0"),
        ("reshape_and_cache", None, "they write other bytes"),
    ],
)
def test_it_stands_aside_if_the_two_disagree(layer_of, log, monkeypatch, name, change, cause):
    right = kvpack.attend
    wrong = (lambda *args, **options: right(*args, **options | change)) if change else mock.Mock()
    monkeypatch.setattr(kvpack if change else attention, name, wrong)
    layer, builder = layer_of(per_layer_sliding_window=4096, sinks=torch.full([3 * HEADS], 3.0))
    (warning,) = (
        each.getMessage()
        for each in log.records
        if (each.name, each.levelno) == ("vllm.kvpack", logging.WARNING)
    )
    assert f"stands aside: {cause}" in warning
    ours, theirs, taken = step(layer, builder, [(1, 100)])
    assert (taken, ours.equal(theirs)) == (0, True)
    (gauge := report.Report()).start([])
    assert gauge.events[0][-1] == "vllm"


def test_a_batch_is_reordered_only_where_that_is_useful_and_safe(layer_of):
    assert layer_of(drafts=2)[1].reorder_batch_threshold == 5
    assert layer_of(alibi_slopes=[0.1] * 3 * HEADS)[1].reorder_batch_threshold is None
    # Whisper's requests would get each other's audio.
    assert layer_of(has_encoder=True)[1].reorder_batch_threshold is None


def test_kvpack_writes_prompts_and_vllm_scattered_tokens(layer_of):
    layer, builder = layer_of()
    for requests, writes in [([(1, 70), (200, 200)], 1), ([(1, 70), (1, 200)], 0)]:
        step(layer, builder, requests)
        with mock.patch.object(attention, "reshape_and_cache", wraps=attention.reshape_and_cache) as write:
            step(layer, builder, requests)
        assert write.call_count == writes


@pytest.mark.parametrize(
    ("environment", "before", "after"),
    [
        ({}, None, "kvpack.vllm.attention.Backend"),
        ({"KVPACK_VLLM_ATTENTION": "off"}, None, ENTRY.value),
        ({"KVPACK_VLLM": "off"}, None, ENTRY.value),
        ({}, "another.Backend", "another.Backend"),
    ],
)
def test_it_is_registered_unless_turned_off_or_taken(environment, before, after):
    with unregistered(), mock.patch.dict(os.environ, environment):
        if before:
            registry.register_backend(ENTRY, before)
        register()
        assert ENTRY.get_path() == after


def test_the_cache_gets_huge_pages_and_keeps_its_bytes(layer_of):
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("Linux offers no huge pages here")
    cache = torch.arange(16 << 20, dtype=torch.int32).view(-1, HEADS, BLOCK_SIZE, 2 * DIM)
    layer_of()[0].bind_kv_cache(cache)
    middle = cache.data_ptr() + cache.nbytes // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
    assert cache.flatten().equal(torch.arange(16 << 20, dtype=torch.int32))
