"""Pushed transfers, in which the prefill server writes the decoder's blocks."""

import uuid
from unittest import mock

import pytest
from hand_offs import (
    ANNOUNCING_GPU,
    GDN,
    GEMMA,
    hybrid_is_right,
    is_plain,
    is_right,
    metrics,
    prefill,
    window_is_right,
)

PUSHES = {"connector": "NixlPushConnector"}


def push(source, decoder, layout, num_tokens=97):
    """A router gives the request one id on both servers, and from 0.36 the transfer too."""
    name = uuid.uuid4()
    with mock.patch("nodes.uuid", mock.Mock(uuid4=lambda: name)):
        ticket = prefill(source, num_tokens, layout, transfer_id=name.hex)
        return decoder.decode(num_tokens, ticket | {"transfer_id": name.hex}, source)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_and_a_cpu_push_to_one_strict_decoder(node, ranks):
    gpu, cpu = node(**ANNOUNCING_GPU, **PUSHES), node(**PUSHES)
    decoder = node(**PUSHES, kvpack="strict", ranks=ranks)
    for source, layout, num_tokens in [(gpu, "plain", 97), (cpu, "native", 150), (gpu, "plain", 330)]:
        assert is_right(push(source, decoder, layout, num_tokens), num_tokens), num_tokens
    assert decoder.loaded_blocks == [2, 2, 4]
    assert sum(count for name, count in metrics(decoder).items() if name.endswith("nixl_push")) >= 3


def test_a_sliding_window_hybrid(node):
    source, decoder = node(**ANNOUNCING_GPU, **GEMMA, **PUSHES), node(**GEMMA, **PUSHES, prefix_caching=False)
    for num_tokens in (97, 400):
        assert window_is_right(push(source, decoder, "plain", num_tokens), num_tokens, num_tokens - 150)
    # The start of this one's window is freed before the push, so it is computed here.
    assert push(source, decoder, "plain", 213)
    assert metrics(decoder)["kvpack_converted_requests_total"] == 2


def test_recurrent_state(node):
    source, decoder = node(**ANNOUNCING_GPU, **GDN, **PUSHES), node(**GDN, **PUSHES)
    assert hybrid_is_right(decoder, push(source, decoder, "plain"), 97, is_transposed=True)


def test_a_cpu_pushes_to_a_gpu(node):
    source, decoder = node(**PUSHES), node(**ANNOUNCING_GPU, **PUSHES, role="kv_consumer")
    assert is_plain(push(source, decoder, "native"))


@pytest.mark.parametrize(
    ("peer", "own", "cause"),
    [
        ({"block_size": 128}, {}, "they hold 128 tokens, not 64, and on this path they must be alike"),
        ({"dtype": "float16"}, {}, "they hold float16"),
        ({}, {"kvpack": "hook"}, "vLLM would not pack them"),
    ],
    ids=["block-size", "dtype", "hook"],
)
def test_refusals(node, log, peer, own, cause):
    assert push(node(**ANNOUNCING_GPU | peer, **PUSHES), node(**own, **PUSHES), "plain") is None
    assert cause in log.text
