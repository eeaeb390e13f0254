"""The connector, between real schedulers and NIXL workers. The expected bytes come from vLLM's op."""

from unittest import mock

import pytest
import torch
from caches import COMPUTES_THE_REST, Window
from hand_offs import GPU, OTHER_LAYOUT, STOCK_CPU, hand_off, is_right, prefill, without_count
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata

import kvpack

ROCM = GPU | {"backend": "ROCM_ATTN"}


@pytest.mark.parametrize(
    ("peer", "layout"),
    [
        (GPU, "plain"),
        (GPU | {"block_size": 16}, "plain"),
        (GPU | {"block_size": 256, "kernel_block_size": 32}, "plain"),
        (STOCK_CPU | {"block_size": 64}, "native"),
        (STOCK_CPU | {"block_size": 128}, "native"),
        ({"block_size": 32}, "native"),
    ],
    ids=["gpu-64", "gpu-16", "gpu-256-in-kernel-blocks-of-32", "stock-cpu-64", "stock-cpu-128", "cpu-32"],
)
def test_any_length_after_any_prefix_cache_hit(node, peer, layout):
    source, decoder = node(**peer), node(block_size=128)
    for num_tokens, cached in [(1, 0), (127, 0), (128, 0), (161, 128), (256, 128), (513, 256), (513, 512)]:
        assert is_right(hand_off(source, decoder, layout, num_tokens), num_tokens), num_tokens
        assert decoder.loaded_blocks[-1] == -(-(num_tokens - cached) // 128)


def test_each_peer_of_a_mixed_fleet_is_converted_its_own_way(node):
    gpu, cpu, decoder = node(**GPU), node(**STOCK_CPU), node()
    for source, layout in [(cpu, "native"), (gpu, "plain"), (cpu, "native")]:
        assert is_right(hand_off(source, decoder, layout, 63), 63)


def test_a_stock_decoder_reads_from_a_kvpack_peer(node):
    assert is_right(hand_off(node(), node(**STOCK_CPU), "native"), tail=torch.nan)


def test_layers_of_different_head_sizes_and_one_that_shares_a_cache(node):
    layers = {"dims": (64, 80, 128), "shared_layer": True}
    assert is_right(hand_off(node(**GPU, **layers), node(**layers), "plain"))


def other_cpu(node, monkeypatch, layout=OTHER_LAYOUT):
    with monkeypatch.context() as patch:
        patch.setattr("kvpack.vllm._adapter.cache.find_layout", lambda *_: layout)
        return node()


def test_an_announced_layout_is_converted(node, monkeypatch):
    assert is_right(hand_off(other_cpu(node, monkeypatch), node(), OTHER_LAYOUT))


def test_a_stated_layout_is_converted(node, log):
    assert is_right(hand_off(node(**STOCK_CPU), node(kvpack_peer_layout=OTHER_LAYOUT), OTHER_LAYOUT))
    assert "on trust" not in log.text


@pytest.mark.parametrize(("dtype", "warns"), [("bfloat16", True), ("float16", False)])
def test_warns_where_a_stock_peers_layout_is_an_assumption(node, log, dtype, warns):
    assert is_right(hand_off(node(**STOCK_CPU, dtype=dtype), node(dtype=dtype), "native"))
    assert ("on trust: it does not run kvpack, so its layout is unknown" in log.text) == warns


def test_a_backend_can_be_stated_to_be_plain(node):
    assert is_right(hand_off(node(**GPU | {"backend": "NEW"}), node(kvpack_plain_backends=["NEW"]), "plain"))


@pytest.mark.parametrize(
    "name", ["TRITON_FLASH_ATTN", "TRITON_FLASHINFER", "FLASHINFER_TS", "ROCM_RDNA_ATTN", "XPU_ATTN"]
)
def test_backends_with_plain_rows(node, name):
    assert is_right(hand_off(node(**GPU | {"backend": name}), node(kvpack="strict"), "plain"))


@pytest.mark.parametrize("block_size", [16, 64])
def test_rocm_pages(node, block_size):
    source, decoder = node(**ROCM, block_size=block_size), node()
    for num_tokens in (1, 97, 200):
        assert is_right(hand_off(source, decoder, "rocm", num_tokens), num_tokens), num_tokens


@pytest.mark.parametrize(("sent", "own"), [("float16", "bfloat16"), ("bfloat16", "float16")])
@pytest.mark.parametrize(
    ("peer", "layout"),
    [(GPU | {"block_size": 16}, "plain"), (STOCK_CPU, "native"), ({}, "native")],
    ids=["gpu", "stock-cpu", "cpu"],
)
def test_another_dtype_is_rounded_where_the_setting_asks(node, peer, layout, sent, own):
    layers = hand_off(node(**peer, dtype=sent), node(dtype=own, kvpack_convert_dtype=True), layout)
    assert is_right(layers, computed_in=getattr(torch, sent))


@pytest.mark.parametrize(
    "setting",
    ["kvpack_peer_layout", "kvpack_plain_backends", "kvpack_require_known_dtype", "kvpack_convert_dtype"],
)
def test_a_bad_setting_is_an_error(node, setting):
    with pytest.raises(ValueError, match=f"{setting} is 'AMX'"):
        node(**{setting: "AMX"})


def test_the_tail_is_zeroed_when_a_router_drops_the_token_count(node):
    source = node(**GPU)
    ticket = without_count(prefill(source, 97, "plain"))
    assert is_right(node().decode(97, ticket, source))


def test_the_decoders_prompt_may_have_one_more_token(node):
    source = node(**GPU)
    assert is_right(node().decode(98, prefill(source, 97, "plain"), source))


@pytest.mark.parametrize(("prefilled", "asked"), [(70, 97), (97, 200)])
def test_what_a_short_transfer_lacks_is_computed(node, prefilled, asked):
    source, decoder = node(**GPU), node()
    layers = decoder.decode(asked, prefill(source, prefilled, "plain"), source)
    if COMPUTES_THE_REST:
        assert is_right([layer[:2] for layer in layers], prefilled)
    else:
        assert layers
        assert decoder.loaded_blocks == []


@pytest.mark.parametrize(("prefilled", "asked"), [(64, 65), (97, 200)])
def test_a_short_transfer_that_hides_its_length_fails_alone(node, log, prefilled, asked):
    source, decoder = node(**GPU), node()
    assert decoder.decode(asked, without_count(prefill(source, prefilled, "plain")), source) is None
    assert f"holds at most {-(-prefilled // 64) * 64} of {asked} tokens" in log.text
    assert is_right(hand_off(source, decoder, "plain"))


def test_the_older_way_to_ask_for_finished_loads_converts_them_too(node):
    source, decoder = node(**GPU), node()
    worker = decoder.worker
    decoder.workers = [older := mock.Mock(wraps=worker, connector_worker=worker.connector_worker)]
    older.get_transfer_results = lambda ids: KVConnectorTransferResults(*worker.get_finished(ids))
    assert is_right(hand_off(source, decoder, "plain"))


def test_a_failed_conversion_fails_alone_and_leaves_no_nan(node, monkeypatch, log):
    source, decoder = node(**GPU), node()
    for cache in decoder.caches.values():
        cache.zero_()
    with monkeypatch.context() as patch:
        patch.setattr(kvpack, "convert", lambda *_, **__: 1 / 0)
        assert hand_off(source, decoder, "plain") is None
    assert "could not convert" in log.text
    assert not any(cache.any() for cache in decoder.caches.values())
    assert is_right(hand_off(source, decoder, "plain"))


HOOK, HYBRID, MLA = {"kvpack": "hook"}, {"groups": [Window()]}, {"backend": "CPU_MLA"}


@pytest.mark.parametrize(
    ("peer", "own", "reason"),
    [
        (GPU | {"block_size": 128}, {}, "they hold 128 tokens"),
        (GPU | {"dtype": "float16"}, {}, "they hold float16, not bfloat16"),
        (MLA | {"dtype": "float16", "kvpack": "off"}, MLA, "they hold float16, not bfloat16"),
        (GPU | {"block_size": 128, "kernel_block_size": 64}, HOOK, "counts in groups of 2"),
        ({"dtype": "float16"}, {}, "they hold float16, not bfloat16"),
        (STOCK_CPU, {"kvpack_peer_layout": "refuse"}, "it does not run kvpack"),
        (GPU | {"backend": "B12X"}, {}, "its backend B12X is not in kvpack_plain_backends"),
        (GPU, {"enforce_handshake_compat": True}, '"enforce_handshake_compat": false'),
        (GPU | {"dtype": "float32"}, {"kvpack_convert_dtype": True}, "they hold float32, not bfloat16"),
        (GPU | {"dtype": "float16"}, HOOK | {"kvpack_convert_dtype": True}, "they hold float16"),
        (ROCM, GPU | {"kvpack": "on"}, "ROCM_ATTN is not known to order a page as FLASH_ATTN does"),
        (GPU | {"backend": "NEW"}, GPU | {"kvpack": "strict"}, "NEW is not known to order a page"),
        (ROCM, HOOK, "their layout is rocm"),
        (STOCK_CPU, {"backend": "FLASH_ATTN"}, "it does not run kvpack, so its layout is unknown"),
        ({}, {"backend": "FLASH_ATTN"} | HOOK, "cannot unpack them here, since KVPACK_VLLM is hook"),
        ({}, {"backend": "ROCM_ATTN"}, "cannot unpack them here, since the cache of layers.0.attn"),
        ({"block_size": 32}, {"backend": "FLASH_ATTN"}, "they hold 32 tokens, not 64, and on this path"),
        (GPU | HYBRID, HYBRID | HOOK, "vLLM would not pack them"),
        (STOCK_CPU | HYBRID | {"block_size": 32}, HYBRID | HOOK, "they hold 32 tokens, not 64"),
        (GPU | {"block_size": 32}, HOOK, "vLLM may misplace blocks"),
        (GPU, HOOK | {"shared_layer": True}, "vLLM would pack twice"),
        (STOCK_CPU, HOOK | {"kvpack_peer_layout": OTHER_LAYOUT}, f"their layout is {OTHER_LAYOUT}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(node, log, peer, own, reason):
    assert hand_off(node(**peer), node(**own), "plain") is None
    assert "kvpack refuses KV blocks from 127.0.0.1" in log.text
    assert reason in log.text


@pytest.mark.parametrize(
    ("peer_kvpack", "peer_version", "reason"),
    [
        ("on", "1.0", "they hold float16"),
        ("off", "0.32.0", "they hold float16"),
        ("off", "1.0", "is unknown"),
    ],
)
def test_the_dtype_of_another_build(node, monkeypatch, log, peer_kvpack, peer_version, reason):
    monkeypatch.setattr("vllm.__version__", peer_version)
    source = node(**GPU | {"kvpack": peer_kvpack}, dtype="float16")
    monkeypatch.setattr("vllm.__version__", "0.32.0+cpu")
    assert hand_off(source, node(kvpack_require_known_dtype=True), "plain") is None
    assert reason in log.text


def test_an_unknown_dtype_is_a_warning_by_default(node, monkeypatch, log):
    decoder = node()
    with monkeypatch.context() as patch:
        patch.setattr("vllm.__version__", "1.0")
        source = node(**GPU)
    assert is_right(hand_off(source, decoder, "plain"))
    assert "on trust: its dtype is unknown" in log.text


@pytest.mark.skipif(COMPUTES_THE_REST, reason="this vLLM computes what a ticket lacks")
def test_a_transfer_that_lacks_a_token_which_would_not_be_recomputed_is_not_used(node, monkeypatch):
    source, decoder = node(**GPU), node()
    monkeypatch.setattr(decoder.scheduler.connector.connector_scheduler, "_prefill_backoff", lambda: 2)
    assert decoder.decode(100, prefill(source, 97, "plain"), source)
    assert decoder.loaded_blocks == []


def test_a_draft_models_dtype_in_the_hash_does_not_hide_the_peers(node, monkeypatch, log):
    """With EAGLE or MTP, vLLM hashes `--kv-cache-dtype` a second time."""
    monkeypatch.setattr(
        metadata,
        "_get_speculative_compatibility_factors",
        lambda config: {"kv_cache_dtype": config.cache_config.cache_dtype},
    )
    assert hand_off(node(**GPU, dtype="float16", kv_cache_dtype="float16"), node(), "plain") is None
    assert "they hold float16" in log.text


def test_a_layout_that_kvpack_does_not_know(node, monkeypatch, log):
    unknown, alike = (other_cpu(node, monkeypatch, layout=None) for _ in range(2))
    assert is_right(hand_off(unknown, alike, "native"), tail=torch.nan)
    assert hand_off(unknown, node(), "native") is None
    assert "kvpack does not know their layout" in log.text


def test_a_hybrid_cache_is_taken_from_an_identical_cpu(node):
    assert is_right(hand_off(node(**HYBRID), node(**HYBRID, **HOOK), "native"), tail=torch.nan)


@pytest.mark.parametrize("first", ["plain", "native"])
def test_without_conversion_the_second_kind_of_peer_is_refused(node, log, first):
    peers, decoder = {"plain": node(**GPU), "native": node(**STOCK_CPU)}, node(**HOOK)
    (second,) = peers.keys() - {first}
    assert is_right(hand_off(peers[first], decoder, first, 63), 63, tail=torch.nan)
    assert hand_off(peers[second], decoder, second, 63) is None
    assert "a second time" in log.text
    assert is_right(hand_off(peers[first], decoder, first, 63), 63, tail=torch.nan)
