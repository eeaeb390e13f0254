"""The connector, between real schedulers and NIXL workers. The expected bytes come from vLLM's op."""

import pytest
import torch
from caches import Window
from hand_offs import (
    GPU,
    OTHER_LAYOUT,
    STOCK_CPU,
    STOCK_GPU,
    hand_off,
    is_plain,
    is_right,
    prefill,
    without_count,
)

import kvpack
from kvpack.vllm.formats import Announcement

ROCM = GPU | {"backend": "ROCM_ATTN"}


@pytest.mark.parametrize(
    ("peer", "layout"),
    [
        (GPU, "plain"),
        (GPU | {"block_size": 16}, "plain"),
        (GPU | {"block_size": 256, "kernel_block_size": 32}, "plain"),
        ({"block_size": 64}, "native"),
        ({"block_size": 128}, "native"),
        ({"block_size": 32}, "native"),
    ],
    ids=["gpu-64", "gpu-16", "gpu-256-in-kernel-blocks-of-32", "cpu-64", "cpu-128", "cpu-32"],
)
def test_any_length_after_any_prefix_cache_hit(node, peer, layout):
    source, decoder = node(**peer), node(block_size=128)
    for num_tokens, cached in [(1, 0), (127, 0), (128, 0), (161, 128), (256, 128), (513, 256), (513, 512)]:
        assert is_right(hand_off(source, decoder, layout, num_tokens), num_tokens), num_tokens
        assert decoder.loaded_blocks[-1] == -(-(num_tokens - cached) // 128)


def test_each_peer_of_a_mixed_fleet_is_converted_its_own_way(node):
    gpu, cpu, decoder = node(**GPU), node(), node()
    for source, layout in [(cpu, "native"), (gpu, "plain"), (cpu, "native")]:
        assert is_right(hand_off(source, decoder, layout, 63), 63)


def test_layers_of_different_head_sizes_and_one_that_shares_a_cache(node):
    layers = {"dims": (64, 80, 128), "shared_layer": True}
    assert is_right(hand_off(node(**GPU, **layers), node(**layers), "plain"))


def test_another_cpus_layout_is_converted(node):
    assert is_right(hand_off(node(layout=OTHER_LAYOUT), node(), OTHER_LAYOUT))


@pytest.mark.parametrize("block_size", [16, 64])
def test_rocm_pages(node, block_size):
    source, decoder = node(**ROCM, block_size=block_size), node()
    for num_tokens in (1, 97, 200):
        assert is_right(hand_off(source, decoder, "rocm", num_tokens), num_tokens), num_tokens


@pytest.mark.parametrize(("sent", "own"), [("float16", "bfloat16"), ("bfloat16", "float16")])
@pytest.mark.parametrize(
    ("peer", "layout"),
    [(GPU | {"block_size": 16}, "plain"), ({}, "native")],
    ids=["gpu", "cpu"],
)
def test_another_dtype_is_rounded_where_the_setting_asks(node, peer, layout, sent, own):
    layers = hand_off(node(**peer, dtype=sent), node(dtype=own, kvpack_convert_dtype=True), layout)
    assert is_right(layers, computed_in=getattr(torch, sent))


@pytest.mark.parametrize(
    "setting",
    ["kvpack_same_host", "kvpack_plain_backends", "kvpack_send_layout", "kvpack_convert_dtype"],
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


@pytest.mark.parametrize(("prefilled", "asked"), [(64, 65), (70, 97), (97, 200)])
@pytest.mark.parametrize("router", [dict, without_count])
def test_what_a_short_transfer_lacks_is_computed(node, prefilled, asked, router):
    source, decoder = node(**GPU), node()
    layers = decoder.decode(asked, router(prefill(source, prefilled, "plain")), source)
    assert is_right([layer[: -(-prefilled // 64)] for layer in layers], prefilled)
    assert list(decoder.scheduled_tokens.values()) == [asked - prefilled]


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


WINDOW, FP16, TRITON = {"groups": [Window()]}, {"dtype": "float16"}, {"backend": "TRITON_ATTN"}
NO_KVPACK = f"it does not run this release of kvpack. To fix it, install kvpack {kvpack.__version__} on it"


@pytest.mark.parametrize(
    ("peer", "own", "reason"),
    [
        (STOCK_GPU, {}, NO_KVPACK),
        (STOCK_GPU, {"enforce_handshake_compat": False}, NO_KVPACK),
        (STOCK_CPU, {}, NO_KVPACK),
        (STOCK_CPU, GPU, NO_KVPACK),
        (STOCK_GPU | TRITON, GPU, NO_KVPACK),
        (GPU | {"block_size": 128}, {}, "they hold 128 tokens"),
        (GPU | FP16, {}, "they hold float16, not bfloat16"),
        (FP16, {}, "they hold float16, not bfloat16"),
        (GPU | {"dtype": "float32"}, {"kvpack_convert_dtype": True}, "they hold float32, not bfloat16"),
        (GPU | {"dims": (64, 64, 128)}, {}, "its keys and values have sizes (128, 128), not (64, 64)"),
        (GPU | {"dims": (64, 64)}, {}, "it has no layer like layers.2.attn"),
        (GPU | WINDOW | {"connector": "NixlPushConnector"}, WINDOW, "only one of the two pushes"),
        (ROCM | {"ranks": 2}, {}, "NIXL cannot divide the pages of ROCM_ATTN"),
        (ROCM, GPU, "between GPUs nothing is converted"),
        (TRITON | FP16, GPU, "between GPUs nothing is converted"),
        (
            {},
            ROCM,
            "cannot unpack them here, since the layout in which ROCM_ATTN holds layers.0.attn is rocm",
        ),
        ({"block_size": 32}, GPU, "they hold 32 tokens, not 64, and on this path"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_refusals(node, log, peer, own, reason):
    source = node(**peer)
    ticket = source.prefill(97, lambda *_: None, transfer_id="a push's")
    assert node(**own).decode(97, ticket, source) is None
    assert "kvpack refuses KV blocks from 127.0.0.1" in log.text
    assert reason in log.text


def test_a_peer_with_another_version_of_the_announcement_is_refused(node, log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Announcement, "VERSION", Announcement.VERSION + 1)
        source = node(**GPU)
    assert hand_off(source, node(), "plain") is None
    assert NO_KVPACK in log.text


def test_a_cpu_build_of_the_same_release_is_taken_and_another_release_is_not(node, log, monkeypatch):
    def start(version, **options):
        monkeypatch.setattr("vllm.__version__", version)
        return node(**options)

    decoder = start("0.32.1+cpu")
    assert is_right(hand_off(start("0.32.0", **GPU), decoder, "plain"))
    assert hand_off(start("0.33.0", **GPU), decoder, "plain", 200) is None
    assert "it runs vLLM '0.33', not '0.32'" in log.text


@pytest.mark.parametrize(("peer", "own"), [(STOCK_GPU, GPU), (GPU, GPU | {"kvpack": "off"})])
def test_a_gpu_without_kvpack_is_left_to_vllm(node, log, peer, own):
    assert is_plain(hand_off(node(**peer), node(**own), "plain"), tail=torch.nan)
    assert "kvpack takes" not in log.text


@pytest.mark.parametrize("peer", [GPU, TRITON], ids=["one-backend", "two"])
def test_gpus_that_write_alike_need_no_setting(node, log, peer):
    assert is_plain(hand_off(node(**peer), node(**GPU), "plain"), tail=torch.nan)
    assert ": as they are" in log.text


@pytest.mark.parametrize(("peer", "layout"), [(GPU, "plain"), ({}, "native")], ids=["gpu", "cpu"])
def test_vllm_itself_refuses_a_cpu_decoder_that_never_loaded_kvpack(node, log, peer, layout):
    assert hand_off(node(**peer), node(kvpack="off"), layout) is None
    assert "compatibility hash mismatch" in log.text
    assert ("only a server with the same kvpack can take these blocks" in log.text) == (layout == "native")


def test_a_stock_decoder_whose_check_is_off_gets_a_gpus_rows_but_no_packed_blocks(node):
    assert is_right(hand_off(node(**GPU), node(**STOCK_CPU), "plain"), tail=torch.nan)
    assert hand_off(node(), node(**STOCK_GPU), "native") is None
