"""Caches in several groups: sliding windows, and attention beside recurrent state."""

import pytest
import torch
from caches import Chunks, Full, State, Window
from hand_offs import (
    GEMMA,
    GPU,
    MAMBA,
    STOCK_CPU,
    STOCK_GPU,
    hand_off,
    hybrid_is_right,
    is_right,
    plain_blocks,
    prefill,
    window_is_right,
    without_count,
)


@pytest.mark.parametrize(
    ("peer", "layout", "own"),
    [
        (GPU, "plain", {}),
        (GPU | {"block_size": 128, "kernel_block_size": 16}, "plain", {}),
        (GPU | {"block_size": 16}, "plain", {"prefix_caching": False}),
        ({"block_size": 32}, "native", {"prefix_caching": False}),
        ({}, "native", {}),
    ],
    ids=["gpu", "gpu-128-in-kernel-blocks-of-16", "gpu-16", "cpu-32", "cpu"],
)
def test_prompts_shorter_and_longer_than_the_window(node, peer, layout, own):
    source, decoder = node(**peer, **GEMMA), node(**own, **GEMMA)
    for num_tokens in (1, 97, 150, 212, 214, 256, 290):
        layers = hand_off(source, decoder, layout, num_tokens)
        assert window_is_right(layers[:6], num_tokens, num_tokens - 150), num_tokens
        assert is_right(layers[6:], num_tokens), num_tokens
    # The last 290 tokens either hit the 256 before them, or need three blocks of each window and all five.
    assert decoder.loaded_blocks[-1] == (3 if own.get("prefix_caching", True) else 3 + 3 + 5)


@pytest.mark.parametrize("block_size", [64, 16])
def test_groups_with_different_block_sizes(node, block_size):
    layers = {"groups": [Window(scale=2), Full()], "dims": (128,), "prefix_caching": block_size == 64}
    source, decoder = node(**GPU, **layers, block_size=block_size), node(**layers)
    for num_tokens in (20, 65, 400, 530):
        window, full = hand_off(source, decoder, "plain", num_tokens)
        assert window_is_right([window], num_tokens, num_tokens - 150), num_tokens
        assert is_right([full], num_tokens), num_tokens


def test_chunked_local_attention(node):
    layers = {"groups": [Chunks(), Full()], "dims": (64,)}
    chunks, full = hand_off(node(**GPU, **layers), node(**layers), "plain", 400)
    assert window_is_right([chunks], 400, 256)
    assert is_right([full], 400)


def test_each_layer_arrives_as_its_own_backend_holds_it(node, log):
    source = node(**GPU, groups=[Full(), Window(backend="B12X")])
    assert hand_off(source, node(groups=[Full(), Window()]), "plain") is None
    assert "its backend B12X" in log.text


def test_a_window_is_placed_when_a_router_drops_the_token_count(node):
    source = node(**GPU, groups=[Window()])
    ticket = without_count(prefill(source, 400, "plain"))
    assert window_is_right(node(groups=[Window()]).decode(400, ticket, source), 400, 250)


@pytest.mark.parametrize("prefilled", [300, 600])
def test_a_window_of_fewer_tokens_is_loaded_and_one_of_more_is_not(node, prefilled):
    source, decoder = node(**GPU, groups=[Window()]), node(groups=[Window()])
    layers = decoder.decode(400, prefill(source, prefilled, "plain"), source)
    if prefilled < 400:
        assert window_is_right([layer[:5] for layer in layers], prefilled, prefilled - 149)
    else:
        assert layers
        assert decoder.loaded_blocks == []


def test_part_of_a_block_never_enters_the_prefix_cache(node, log):
    assert hand_off(node(**GPU, **GEMMA, block_size=16), node(**GEMMA), "plain") is None
    assert "frees a sliding window's past in blocks of 16, not 64" in log.text


@pytest.mark.parametrize(
    "peer",
    [{}, {"block_size": 32}, {"block_size": 128, "kernel_block_size": 32}],
    ids=["gpu", "gpu-32", "gpu-128-in-kernel-blocks-of-32"],
)
def test_attention_is_converted_and_mambas_state_is_left_alone(node, peer):
    source, decoder = node(**GPU, **peer, **MAMBA), node(**MAMBA)
    for num_tokens in (30, 65, 200):
        assert hybrid_is_right(decoder, hand_off(source, decoder, "plain", num_tokens), num_tokens)


ATTENTION_FIRST = MAMBA | {"groups": [Full(), State()]}
HALF_STATE = {"groups": [Full(), State(dtype=torch.bfloat16)]}
WIDE_STATE = {"groups": [Full(), State(width=5)]}  # as with speculative decoding
FP16 = {"dtype": "float16"}


@pytest.mark.parametrize(
    ("peer", "own", "reason"),
    [
        (STOCK_GPU | MAMBA, MAMBA, "it does not run this release of kvpack"),
        (STOCK_CPU | MAMBA, GPU | MAMBA, "it does not run this release of kvpack"),
        (ATTENTION_FIRST | HALF_STATE, ATTENTION_FIRST, "in bfloat16 and bfloat16, not"),
        (ATTENTION_FIRST | WIDE_STATE, ATTENTION_FIRST, "is MAMBA2_ATTN's of [5] and"),
        (
            GPU | MAMBA | FP16,
            MAMBA | {"kvpack_convert_dtype": True},
            "in float16 and float32, not",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(node, log, peer, own, reason):
    assert hand_off(node(**peer), node(**own), "plain") is None
    assert reason in log.text


def test_a_state_of_other_tokens_is_not_loaded(node):
    source, decoder = node(**MAMBA), node(**MAMBA)
    for num_tokens in (90, 96):
        assert decoder.decode(num_tokens, prefill(source, 97, "native"), source)
    assert not any(decoder.loaded_blocks)


def test_a_gpu_decoder_takes_a_gpu(node):
    *_, layer = hand_off(node(**GPU, **MAMBA), node(**GPU, **MAMBA), "plain", 129)
    assert layer[:2].equal(plain_blocks(layer, 2, 128, 0))
