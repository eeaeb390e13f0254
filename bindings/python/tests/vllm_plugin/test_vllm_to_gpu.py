"""A GPU server that takes a CPU's blocks. Its caches are on the stand-in device."""

import pytest
import stand_in_device
import torch
from hand_offs import (
    BUFFERED,
    GDN,
    GEMMA,
    GPU,
    MAMBA,
    STOCK_GPU,
    hand_off,
    hybrid_is_right,
    is_plain,
    metrics,
    plain_blocks,
    prefill,
)
from prompts import PENGUIN, answers, holds, run, send, step, ticket_for

from kvpack import _device

WAYS = pytest.mark.parametrize("way", [GPU, BUFFERED], ids=["vram", "host-buffer"])


@pytest.fixture
def gpu(node):
    def start(**options):
        server = node(**options)
        for own in (worker._receiver.own for worker in server.workers):
            vars(own)["caches"] = {name: stand_in_device.to_device(each) for name, each in own.caches.items()}
        return server

    with stand_in_device.installed():
        yield start


@WAYS
def test_cpus_and_gpus_feed_one_gpu(node, gpu, log, way):
    cpu, other, decoder = node(), node(**GPU), gpu(**way)
    for num_tokens in (97, 200):
        before = _device.taken.total()
        assert is_plain(hand_off(cpu, decoder, "native", num_tokens), num_tokens)
        assert _device.taken.total() > before
    assert is_plain(hand_off(other, decoder, "plain", 330), 330, tail=torch.nan)
    assert decoder.loaded_blocks == [2, 3, 3]
    assert "of 64 tokens to plain of 64" in log.text
    assert metrics(decoder)["kvpack_converted_requests_total"] == 2


def test_a_host_buffer_is_not_copied_before_it_is_unpacked(node, gpu):
    source, decoder = node(), gpu(**BUFFERED)
    decoder.worker.connector_worker.copy_blocks = None
    assert is_plain(hand_off(source, decoder, "native"))


@WAYS
@pytest.mark.parametrize(
    ("hybrid", "ranks"), [(MAMBA, 1), (GDN, 1), (GDN, 2)], ids=["mamba", "gdn", "gdn-divided"]
)
def test_recurrent_state(node, gpu, way, hybrid, ranks):
    source, decoder = node(**hybrid), gpu(**way, **hybrid, ranks=ranks)
    assert hybrid_is_right(decoder, hand_off(source, decoder, "native"), 97, rows_are_right=is_plain)


@WAYS
def test_a_sliding_window_hybrid(node, gpu, way):
    layers = hand_off(node(**GEMMA), gpu(**way, **GEMMA), "native", 400)
    assert all(each[3:].equal(plain_blocks(each, 7, 400, 0)[3:]) for each in layers)


@pytest.mark.parametrize(
    ("peer", "own", "layout"),
    [
        ({"dtype": "float16"}, {"dtype": "float16"}, "native"),
        (BUFFERED | {"kvpack_send_layout": "amx"}, {}, "plain"),
        ({"ranks": 2}, {}, "native"),
    ],
    ids=["fp16", "packed-on-the-way", "ranks"],
)
def test_other_peers_that_hold_packed_blocks(node, gpu, peer, own, layout):
    assert is_plain(hand_off(node(**peer), gpu(**BUFFERED, **own), layout))


def test_a_peer_that_is_forgotten_as_its_read_ends_is_still_unpacked(node, gpu):
    source, decoder = node(), gpu(**GPU)
    ticket, nixl = prefill(source, 97, "native"), decoder.worker.connector_worker
    results = nixl.get_transfer_results

    def forgetting():
        if (found := results()).finished_recving:
            nixl._cleanup_remote_engine(ticket["remote_engine_id"])
        return found

    nixl.get_transfer_results = forgetting
    assert is_plain(decoder.decode(97, ticket, source))


def a_second_turn(source, decoder):
    turn = send(decoder, PENGUIN, 199, ticket_for(source, PENGUIN, 199))
    answers([decoder, source], turn)
    ticket = decoder.tickets[turn.request_id]
    return ticket, send(source, PENGUIN, 300, ticket)


CHAT = {"bidirectional_kv_xfer": True, "prefix_caching": False, "dims": (64,)}


@WAYS
def test_an_earlier_turn_is_read_back(node, gpu, way):
    source, decoder = gpu(**way, **CHAT), node(**CHAT)
    ticket, request = a_second_turn(source, decoder)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == 199
    assert metrics(source)["kvpack_converted_requests_total"] == 1
    run([decoder, source], lambda: not holds(decoder, ticket))

    # The decoder then reads all of it, so a host buffer must hold plain rows again.
    last = send(decoder, PENGUIN, 300, source.tickets[request.request_id])
    assert answers([decoder, source], last) == [{PENGUIN}]
    assert last.loaded == 299


def test_a_turn_that_never_reached_a_decoders_host_buffer_is_computed(node, gpu):
    source, decoder = node(**CHAT), gpu(**BUFFERED, **CHAT)
    _, request = a_second_turn(source, decoder)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == 0


def test_vllm_alone_never_reads_a_turn_back(node, gpu):
    source, decoder = node(**BUFFERED | STOCK_GPU, **CHAT), node(**STOCK_GPU, **CHAT)
    _, request = a_second_turn(source, decoder)
    step(source)
    assert request.status.name == "WAITING_FOR_REMOTE_KVS"
    assert not any(source.loaded_blocks)
