"""Pushed transfers, in which the prefill server writes the decoder's blocks."""

import uuid
from unittest import mock

import pytest
import torch
from hand_offs import (
    ANNOUNCING_GPU,
    GDN,
    GEMMA,
    GPU,
    hybrid_is_right,
    is_plain,
    is_right,
    metrics,
    prefill,
    window_is_right,
)
from prompts import run
from renaming import hide_attribute

from kvpack.vllm._adapter import names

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


@pytest.mark.parametrize("gpu", [GPU, ANNOUNCING_GPU], ids=["stock", "kv_both"])
def test_a_cpu_pushes_nothing_to_a_gpu_that_would_not_unpack_it(node, log, gpu):
    source, decoder = node(**PUSHES), node(**gpu, **PUSHES)

    def wait_for_the_refusal(num_tokens, ticket, source):
        request = decoder.submit(num_tokens, ticket)
        run([], lambda: [source.step(), decoder.step()] and "kvpack pushes no blocks" in log.text)
        return request

    decoder.decode = wait_for_the_refusal
    assert not push(source, decoder, "native").is_finished()
    assert all(cache.isnan().all() for cache in decoder.caches.values())


def test_a_cpu_pushes_to_a_like_cpu_without_kvpack(node):
    assert is_right(push(node(**PUSHES), node(kvpack="off", **PUSHES), "native"), tail=torch.nan)


def test_a_release_without_a_name_says_so_and_refuses(node, log, monkeypatch):
    hide_attribute(monkeypatch, names.Pushes.at, "_xfer_blocks_for_req")
    assert push(node(**GPU, **PUSHES), node(**PUSHES), "plain") is None
    assert "kvpack runs without conversion" in log.text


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
