"""Pushed transfers, in which the prefill server writes the decoder's blocks."""

import functools
import time
import uuid
from unittest import mock

import pytest
import torch
from hand_offs import (
    GDN,
    GEMMA,
    GPU,
    STOCK_GPU,
    hybrid_is_right,
    is_plain,
    is_right,
    metrics,
    prefill,
    window_is_right,
)
from prompts import PENGUIN, TOMATO, answers, holds, run, send, step
from weights import with_one_number_changed

from kvpack.vllm.tickets import reader

TRITON = {"backend": "TRITON_ATTN"}
PUSHES = {"connector": "NixlPushConnector"}


def push(source, decoder, layout, num_tokens=97):
    """A router gives the request one id on both servers, and from 0.36 the transfer too."""
    name = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        for each in (source, decoder):
            patch.setattr(each, "submit", functools.partial(each.submit, name=name))
        ticket = prefill(source, num_tokens, layout, transfer_id=name)
        return decoder.decode(num_tokens, ticket | {"transfer_id": name}, source)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_and_a_cpu_push_to_one_decoder(node, ranks):
    gpu, cpu = node(**GPU, **PUSHES), node(**PUSHES)
    decoder = node(**PUSHES, ranks=ranks)
    for source, layout, num_tokens in [(gpu, "plain", 97), (cpu, "native", 150), (gpu, "plain", 330)]:
        assert is_right(push(source, decoder, layout, num_tokens), num_tokens), num_tokens
    assert decoder.loaded_blocks == [2, 2, 4]
    assert sum(count for name, count in metrics(decoder).items() if name.endswith("nixl_push")) >= 3


def test_blocks_are_pushed_once_though_each_rank_asks(node):
    """A second write could land on blocks that the decoder has already packed."""
    source, decoder = node(**GPU, **PUSHES), node(**PUSHES, ranks=2)
    nixl = source.workers[0].connector_worker
    with mock.patch.object(nixl, "_xfer_blocks_for_req", wraps=nixl._xfer_blocks_for_req) as write:
        for num_tokens in (97, 150, 330):
            assert is_right(push(source, decoder, "plain", num_tokens), num_tokens)
    assert write.call_count == 3


def test_only_the_receiver_needs_a_setting(node):
    source, decoder = node(**GPU, **PUSHES, dtype="float16"), node(**PUSHES, kvpack_convert_dtype=True)
    assert is_right(push(source, decoder, "plain"), computed_in=torch.float16)


def test_a_sliding_window_hybrid(node):
    source, decoder = node(**GPU, **GEMMA, **PUSHES), node(**GEMMA, **PUSHES, prefix_caching=False)
    for num_tokens in (97, 400):
        assert window_is_right(push(source, decoder, "plain", num_tokens), num_tokens, num_tokens - 150)
    # The start of this one's window is freed before the push, so it is computed here.
    assert push(source, decoder, "plain", 213)
    assert metrics(decoder)["kvpack_converted_requests_total"] == 2


def test_recurrent_state(node):
    source, decoder = node(**GPU, **GDN, **PUSHES), node(**GDN, **PUSHES)
    assert hybrid_is_right(decoder, push(source, decoder, "plain"), 97, is_transposed=True)


@pytest.mark.parametrize("role", ["kv_consumer", "kv_both"])
def test_a_cpu_pushes_to_a_gpu(node, role):
    source, decoder = node(**PUSHES), node(**GPU, **PUSHES, role=role)
    assert is_plain(push(source, decoder, "native"))


@pytest.mark.parametrize(("peer", "own"), [(GPU, STOCK_GPU), (STOCK_GPU, GPU), (GPU, GPU), (TRITON, GPU)])
def test_gpus_push_to_each_other_with_or_without_kvpack(node, peer, own):
    assert is_plain(push(node(**peer, **PUSHES), node(**own, **PUSHES), "plain"), tail=torch.nan)


@pytest.mark.parametrize(
    ("peer", "own", "cause"),
    [
        (GPU | {"block_size": 128}, {}, "they hold 128 tokens, not 64, and on this path they must be alike"),
        (GPU | {"dtype": "float16"}, {}, "they hold float16"),
        (GPU | {"weights": with_one_number_changed()}, {}, "its weights are"),
        (STOCK_GPU, {}, "it does not run this release of kvpack"),
        ({}, {"kvpack": "off"}, "only a server with the same kvpack"),
    ],
    ids=["block-size", "dtype", "weights", "stock-peer", "stock-decoder"],
)
def test_a_refused_push_ends_in_an_error_every_time(node, log, peer, own, cause):
    source, decoder = node(**peer, **PUSHES), node(**own, **PUSHES)
    assert [push(source, decoder, "plain") for _ in range(2)] == [None] * 2
    assert cause in log.text


@pytest.fixture
def server(node):
    return functools.partial(node, dims=(64,), dtype="float16", prefix_caching=False, **PUSHES)


def start_prefill(source, word, name="id"):
    return send(source, word, 100, {"do_remote_decode": True, "transfer_id": name}, name=name)


def ticket_of(source, request):
    answers([source], request)
    step(source)
    return source.tickets[request.request_id] | {"transfer_id": request.kv_transfer_params["transfer_id"]}


def made_up(source, name="id"):
    """As a router does that sends to both servers at once."""
    nixl = source.scheduler.connector.connector_scheduler
    fields = {"remote_engine_id": nixl.engine_id, "remote_host": "127.0.0.1", "tp_size": 1}
    fields |= {"remote_port": nixl.side_channel_port, "remote_request_id": name, "transfer_id": name}
    return fields | {"do_remote_prefill": True}


def with_a_reused_id(source, decoder):
    """The first prefill is abandoned."""
    ticket_of(source, start_prefill(source, TOMATO))
    request = send(decoder, PENGUIN, 100, ticket_of(source, start_prefill(source, PENGUIN)), name="id")
    return answers([decoder, source], request), request.loaded


def test_vllm_alone_pushes_an_abandoned_prefill_to_the_next_request_with_its_id(server):
    assert with_a_reused_id(server(kvpack="off"), server(kvpack="off")) == ([{TOMATO}], 99)


def test_a_request_that_reuses_an_id_gets_its_own_blocks(server):
    assert with_a_reused_id(server(), server()) == ([{PENGUIN}], 99)


@pytest.mark.parametrize("steps_ahead", [0, 5], ids=["together", "decoder-first"])
def test_a_router_may_send_to_both_servers_at_once(server, steps_ahead):
    source, decoder = server(chunk=10), server()
    request = send(decoder, PENGUIN, 100, made_up(source), name="id")
    for _ in range(steps_ahead):
        step(decoder)
    start_prefill(source, PENGUIN)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == 99
    run([decoder, source], lambda: not source.scheduler.has_requests())


def test_a_made_up_ticket_that_finds_only_an_abandoned_prefill_is_computed(server):
    source, decoder = server(), server()
    ticket_of(source, start_prefill(source, TOMATO))
    request = send(decoder, PENGUIN, 100, made_up(source), name="id")
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert metrics(decoder)["kvpack_unused_tickets_total other_prompt"] == 1


def test_a_prefill_that_never_comes_is_computed(server, monkeypatch):
    monkeypatch.setattr(reader, "TIMEOUT_SECONDS", 0.05)
    source, decoder = server(), server()
    assert answers([decoder, source], send(decoder, PENGUIN, 100, made_up(source), name="id")) == [{PENGUIN}]


def test_a_retry_and_a_second_sample_are_computed(server):
    source, decoder = server(), server()
    ticket = ticket_of(source, start_prefill(source, PENGUIN))
    requests = [send(decoder, PENGUIN, 100, ticket, name="id") for _ in range(2)]
    assert answers([decoder, source], *requests) == [{PENGUIN}] * 2
    run([decoder, source], lambda: not holds(source, ticket))
    requests.append(send(decoder, PENGUIN, 100, ticket, name="id"))
    assert answers([decoder, source], *requests) == [{PENGUIN}] * 3
    assert [each.loaded for each in requests] == [99, 0, 0]


def test_an_aborted_twin_does_not_end_the_push(server):
    source, decoder = server(), server()
    ticket = ticket_of(source, start_prefill(source, PENGUIN))
    request = send(decoder, PENGUIN, 100, ticket, name="id")
    run([], lambda: decoder.scheduler.connector._reader.is_ready(request))
    decoder.abort(send(decoder, PENGUIN, 100, ticket, name="id"))
    for _ in range(20):
        step(source)
        time.sleep(0.001)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == 99


def test_a_push_that_fails_on_the_prefill_server_ends_in_an_error(server):
    source, decoder = server(), server()
    source.scheduler.connector._ledger._grace_seconds = 0.2
    source.worker.connector_worker._do_start_push_kv = lambda *_: None
    request = send(decoder, PENGUIN, 100, ticket_of(source, start_prefill(source, PENGUIN)), name="id")
    assert answers([decoder, source], request) == [None]
    assert metrics(decoder)["kvpack_refused_requests_total push"] == 1
    run([decoder], lambda: not decoder.scheduler.requests)


def test_a_push_that_cannot_be_confirmed_is_not_used(server, monkeypatch):
    monkeypatch.setattr(reader, "_TRUSTED_SHARE", 0)
    source, decoder = server(), server()
    request = send(decoder, PENGUIN, 100, ticket_of(source, start_prefill(source, PENGUIN)), name="id")
    run([decoder], lambda: decoder.loaded_blocks)
    source.scheduler.reset_connector_cache()
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert (request.loaded, metrics(decoder)["kvpack_unused_tickets_total freed_in_read"]) == (0, 1)
