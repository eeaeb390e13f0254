"""Peers that NIXL cannot read: ranks that it cannot join, and GPU memory that the link cannot reach."""

from unittest import mock

import pytest
from caches import PAIRS_SHARDS
from hand_offs import GPU, MAMBA, hand_off, hybrid_is_right, is_right, metrics
from nodes import write_model

from kvpack.vllm import handshake


def assert_one_line(log, decoder, reason, *words):
    (line,) = [message for message in log.messages if "kvpack refuses" in message]
    assert all(each in line for each in words), line
    assert not any(record.exc_info for record in log.records)
    assert metrics(decoder)[f"kvpack_refused_requests_total {reason}"] == 2


@pytest.mark.parametrize(("theirs", "ours", "block_size"), [(2, 1, 64), (1, 2, 16), (2, 2, 16)])
def test_ranks_that_every_release_joins(node, theirs, ours, block_size):
    assert is_right(hand_off(node(**GPU, ranks=theirs, block_size=block_size), node(ranks=ours), "plain"))


@pytest.mark.parametrize(
    ("peer", "cause", "remedy"),
    [
        ({"ranks": 2, "block_size": 16}, "cannot join its 2 ranks", "the same --block-size"),
        ({"ranks": 4}, "cannot join its 4 ranks", "no more ranks than the model has KV heads"),
    ],
    ids=["smaller-blocks", "replicated-heads"],
)
def test_ranks_that_only_newer_releases_join(node, log, peer, cause, remedy):
    source, decoder = node(**GPU, **peer), node()
    for num_tokens in (97, 200):
        layers = hand_off(source, decoder, "plain", num_tokens)
        assert is_right(layers, num_tokens) if PAIRS_SHARDS else layers is None
    if not PAIRS_SHARDS:
        assert_one_line(log, decoder, "parallelism", cause, remedy)


def test_a_hybrids_ranks_may_differ_in_block_size_where_one_holds_all_heads(node, tmp_path):
    model = write_model(tmp_path, heads=1)
    source, decoder = node(model, **GPU, **MAMBA, ranks=2, block_size=32), node(model, **MAMBA)
    assert hybrid_is_right(decoder, hand_off(source, decoder, "plain"), 97)


def test_ranks_that_do_not_divide(node, log, tmp_path):
    model = write_model(tmp_path, heads=6)
    source, decoder = node(model, **GPU, ranks=3), node(model, ranks=2)
    for _ in range(2):
        assert decoder.decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "NIXL cannot map its 3 ranks to 2" in log.text


@pytest.fixture
def break_the_link(monkeypatch):
    """Every peer claims GPU memory. The real failure needs a GPU, and is among the live scenarios."""
    decode = handshake.decode
    monkeypatch.setattr(handshake, "decode", lambda payload: decode(payload) | {"region_mem_types": ["VRAM"]})

    def fail(node, call, kind=RuntimeError):
        failing = mock.Mock(side_effect=kind("NIXL_ERR_BACKEND"))
        monkeypatch.setattr(node.worker.connector_worker.nixl_wrapper, call, failing)
        return failing

    return fail


@pytest.mark.parametrize("call", ["transfer", "check_xfer_state"])
def test_gpu_memory_that_cannot_be_read(node, log, break_the_link, call):
    source, decoder = node(**GPU), node()
    break_the_link(decoder, call)
    assert [hand_off(source, decoder, "plain") for _ in range(2)] == [None] * 2
    assert_one_line(log, decoder, "memory", "NIXL_ERR_BACKEND", '"kv_buffer_device": "cpu"')


@pytest.mark.parametrize(("has_worked", "error"), [(True, RuntimeError), (False, AssertionError)])
def test_the_link_is_not_blamed_once_it_has_worked_or_for_a_bug(node, log, break_the_link, has_worked, error):
    source, decoder = node(**GPU), node()
    if has_worked:
        assert is_right(hand_off(source, decoder, "plain", 30), 30)
    break_the_link(decoder, "transfer", error)
    assert hand_off(source, decoder, "plain") is None
    assert "kvpack refuses" not in log.text
    assert "NIXL transfer failure" in log.text
