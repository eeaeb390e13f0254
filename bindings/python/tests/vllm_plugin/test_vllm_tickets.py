"""A decoder uses a transfer only if the blocks held the request's own tokens for the whole of the read."""

import functools
import logging
import math
import threading
import time
from types import SimpleNamespace

import pytest
import stand_in_device
import torch
import zmq
from caches import Full, State, Window
from hand_offs import BUFFERED, metrics, unused, without_count
from prompts import (
    PENGUIN,
    TOMATO,
    answers,
    holds,
    overwrite,
    run,
    send,
    step,
    ticket_for,
    was_notified,
)

from kvpack.vllm import handshake
from kvpack.vllm.tickets import ledger, reader, wire

GROUPS = {"dense": [Full()], "window": [Window(), Full()], "mamba": [Full(), State()]}


@pytest.fixture
def server(node):
    return functools.partial(node, dims=(64,), dtype="float16")


def delay_reads(decoder):
    """Holds up the handshake, and with it every read that the scheduler has ordered."""
    worker, go = decoder.worker.connector_worker, threading.Event()
    shake_hands = worker._nixl_handshake
    worker._nixl_handshake = lambda *args: go.wait(60) and shake_hands(*args)
    return go


def end_the_lease(source, ticket):
    source.worker.connector_worker._reqs_to_send[ticket["remote_request_id"]] = 0
    run([source], lambda: was_notified(source, ticket))
    step(source)


# Each case gives its decoder, and requests that must be answered with their own word.


def siblings_that_do_not_fit(start_source, start_decoder):
    source, decoder = start_source(), start_decoder(prefix_caching=False)
    ticket = ticket_for(source, PENGUIN, 960)
    siblings = [send(decoder, PENGUIN, 960, ticket, max_tokens=10) for _ in range(8)]
    run([decoder, source], lambda: was_notified(source, ticket))
    overwrite(source)
    return source, decoder, siblings


def a_retry(start_source, start_decoder, is_elsewhere=False):
    source, decoder = start_source(), start_decoder(prefix_caching=False)
    ticket = ticket_for(source, PENGUIN, 100)
    assert answers([decoder, source], send(decoder, PENGUIN, 100, ticket)) == [{PENGUIN}]
    run([decoder, source], lambda: not holds(source, ticket))
    overwrite(source)
    decoder = start_decoder() if is_elsewhere else decoder
    return source, decoder, [send(decoder, PENGUIN, 100, ticket)]


def a_retry_on_another_decoder(start_source, start_decoder):
    return a_retry(start_source, start_decoder, is_elsewhere=True)


def a_ticket_after_its_lease(start_source, start_decoder):
    source, decoder = start_source(kv_lease_duration=0), start_decoder()
    ticket = ticket_for(source, PENGUIN, 100)
    run([source], lambda: not holds(source, ticket))
    overwrite(source)
    return source, decoder, [send(decoder, PENGUIN, 100, ticket)]


def a_lease_that_ends_in_the_read(start_source, start_decoder, grace_seconds=60):
    source, decoder = start_source(), start_decoder()
    if record := getattr(source.scheduler.connector, "_ledger", None):
        record._grace_seconds = grace_seconds
    ticket, go = ticket_for(source, PENGUIN, 100), delay_reads(decoder)
    request = send(decoder, PENGUIN, 100, ticket)
    run([decoder], lambda: decoder.loaded_blocks)
    end_the_lease(source, ticket)
    overwrite(source)
    go.set()
    return source, decoder, [request]


def a_read_that_outlasts_all_patience(start_source, start_decoder):
    return a_lease_that_ends_in_the_read(start_source, start_decoder, grace_seconds=0)


def a_list_of_prompts(start_source, start_decoder, first_length=100):
    source, decoder = start_source(), start_decoder()
    ticket = ticket_for(source, PENGUIN, first_length)
    return source, decoder, [send(decoder, PENGUIN, first_length, ticket), send(decoder, TOMATO, 100, ticket)]


def a_list_that_starts_with_a_longer_prompt(start_source, start_decoder):
    return a_list_of_prompts(start_source, start_decoder, first_length=200)


def only_a_ticket_for_more_tokens(start_source, start_decoder):
    source, decoder = start_source(), start_decoder()
    return source, decoder, [send(decoder, TOMATO, 100, ticket_for(source, PENGUIN, 200))]


# What a decoder counts.
CASES = {
    siblings_that_do_not_fit: {},
    a_retry: {"expired": 1},
    a_retry_on_another_decoder: {"expired": 1},
    a_ticket_after_its_lease: {"expired": 1},
    a_lease_that_ends_in_the_read: {},
    a_read_that_outlasts_all_patience: {"freed_in_read": 1},
    a_list_of_prompts: {"other_prompt": 1},
    a_list_that_starts_with_a_longer_prompt: {"length": 1},
    only_a_ticket_for_more_tokens: {"length": 1},
}


def play(server, case, source_mode, decoder_mode):
    starts = (functools.partial(server, kvpack=mode) for mode in (source_mode, decoder_mode))
    source, decoder, requests = case(*starts)
    return source, decoder, answers([decoder, source], *requests) == [{each.word} for each in requests]


@pytest.mark.parametrize("case", CASES)
def test_vllm_alone_answers_from_another_prompt(server, case):
    *_, is_right = play(server, case, "off", "off")
    assert not is_right


@pytest.mark.parametrize("case", CASES)
def test_with_kvpack_on_both_sides(server, log, case):
    source, decoder, is_right = play(server, case, "on", "on")
    assert is_right
    assert unused(decoder) == CASES[case]
    assert log.text.count("kvpack does not use a request's ticket from 127.0.0.1:") == len(CASES[case])
    assert not any(each.levelno == logging.ERROR and each.name == "vllm.kvpack" for each in log.records)
    if case is not only_a_ticket_for_more_tokens:  # whose blocks wait for their lease
        run([decoder, source], lambda: not source.scheduler.requests)
    assert not decoder.scheduler.requests


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_siblings_that_fit_compute_only_their_last_token(server, prefix_caching, groups):
    source = server(groups=groups, prefix_caching=False)
    decoder = server(groups=groups, prefix_caching=prefix_caching and groups != GROUPS["mamba"])
    answers([decoder], send(decoder, PENGUIN, 70))
    if not prefix_caching:
        overwrite(decoder)
    ticket = ticket_for(source, PENGUIN, 200)
    siblings = [send(decoder, PENGUIN, 200, ticket) for _ in range(4)]
    assert answers([decoder, source], *siblings) == [{PENGUIN}] * 4
    assert [each.loaded for each in siblings] == [199] * 4
    assert len(decoder.loaded_blocks) == 4


@pytest.mark.parametrize("way", [{}, BUFFERED], ids=["nixl", "shared"])
def test_a_sample_that_comes_after_the_first_is_done_still_reads(server, log, monkeypatch, way):
    monkeypatch.setattr(ledger, "LINGER_SECONDS", 60)
    with stand_in_device.installed():
        source, decoder = server(**way), server(prefix_caching=False)
        ticket = ticket_for(source, PENGUIN, 100)
    for index in range(4):
        monkeypatch.setattr(ledger, "LINGER_SECONDS", 60 * (index < 3))
        sample = send(decoder, PENGUIN, 100, ticket, name=f"{index}_cmpl")
        assert answers([decoder, source], sample) == [{PENGUIN}]
        assert sample.loaded == 99
        run([decoder, source], lambda: was_notified(source, ticket))
    run([decoder, source], lambda: not holds(source, ticket))
    assert not [record for record in log.records if record.levelno >= logging.ERROR]
    assert not metrics(source)["nixl_num_kv_expired_reqs_total"]


def test_a_dropped_ticket_sends_no_more_heartbeats(server):
    source, decoder = server(), server()
    request = send(decoder, TOMATO, 100, ticket_for(source, PENGUIN, 100), max_tokens=500)
    run([decoder, source], lambda: request.answer)
    assert decoder.scheduler.connector.connector_scheduler._heartbeat_by_engine == {}


@pytest.mark.parametrize(("word", "delta"), [(PENGUIN, -7), (TOMATO, None)])
def test_a_dropped_ticket_shifts_no_positions(server, word, delta):
    source, decoder = server(), server()
    request = send(decoder, word, 100, ticket_for(source, PENGUIN, 100) | {"mrope_position_delta": -7})
    assert answers([decoder, source], request) == [{word}]
    assert request.sampling_params.extra_args["kv_transfer_params"]["mrope_position_delta"] == delta


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_peers_end_is_noticed_without_a_timeout(monkeypatch, host):
    monkeypatch.setattr(handshake, "TIMEOUT_SECONDS", math.inf)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as peer:
        port = peer.bind_to_random_port("tcp://127.0.0.1")
        first = wire.Channel(host, port)
        peer.recv_multipart()
    for channel in (first, wire.Channel(host, port)):
        reply = channel.ask(ledger.Question("request", b"", "hold", False))
        run([], lambda: channel.wait(reply) == "unreachable")  # noqa: B023


@pytest.mark.parametrize(("grace_seconds", "counts"), [(60, {}), (0, {"expired": 4})])
def test_a_request_that_waits_for_room_asks_again(server, monkeypatch, grace_seconds, counts):
    monkeypatch.setattr(reader, "_RENEWAL_SECONDS", 0)
    monkeypatch.setattr(wire, "_PATIENCE_SECONDS", 1)

    def start_source():
        source = server()
        source.scheduler.connector._ledger._grace_seconds = grace_seconds
        return source

    source, decoder, siblings = siblings_that_do_not_fit(start_source, server)
    assert answers([decoder, source], *siblings) == [{PENGUIN}] * 8
    assert {reason: n for reason, n in unused(decoder).items() if reason != "freed_in_read"} == counts


def test_a_ticket_for_one_engine_is_not_read_from_another(server):
    source, other, decoder = server(), server(), server()
    others = ticket_for(other, TOMATO, 100)
    answers([decoder, other], send(decoder, TOMATO, 100, others))
    ticket = ticket_for(source, PENGUIN, 100) | {"remote_engine_id": others["remote_engine_id"]}
    request = send(decoder, PENGUIN, 100, ticket)
    assert answers([decoder, source, other], request) == [{PENGUIN}]
    assert request.loaded == 99


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("patience", [0, 1], ids=["late", "at-once"])
def test_a_discarded_load_leaves_nothing_and_keeps_what_was_cached(server, monkeypatch, groups, patience):
    monkeypatch.setattr(wire, "_PATIENCE_SECONDS", patience)
    options = {"groups": groups, "prefix_caching": groups == [Full()]}
    source, decoder = server(**options), server(**options)
    for cache in decoder.caches.values():
        cache.zero_()
    answers([decoder], send(decoder, PENGUIN, 130))
    source.scheduler.connector._ledger._grace_seconds = 0
    ticket, go = ticket_for(source, PENGUIN, 300), delay_reads(decoder)
    request = send(decoder, PENGUIN, 300, ticket)
    run([decoder], lambda: decoder.loaded_blocks)
    end_the_lease(source, ticket)
    run([source], lambda: not holds(source, ticket))
    for cache in source.caches.values():
        cache.view(torch.uint8).fill_(255)  # NaN
    go.set()

    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == (128 if options["prefix_caching"] else 0)
    attention = decoder.caches[f"layers.{groups.index(Full())}.attn"]
    assert State() in groups or not attention[1:].isnan().any()  # a state is always written whole
    assert unused(decoder) == {"freed_in_read": 1}


def test_a_slow_read_is_confirmed_under_a_connector_that_drops_second_reports(server, monkeypatch):
    monkeypatch.setattr(reader, "_TRUSTED_SHARE", 0)
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    source, decoder = (
        server(),
        server(connector="MultiConnector", connectors=[nixl], load_policy="range_aware"),
    )
    request = send(decoder, PENGUIN, 100, ticket_for(source, PENGUIN, 100))
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == 99


def test_an_answer_that_comes_a_step_late_confirms_a_slow_read(server, monkeypatch):
    monkeypatch.setattr(reader, "_TRUSTED_SHARE", 0)
    source, decoder = server(), server()
    answer, go = source.scheduler.connector._ledger.answer, threading.Event()
    late = lambda question: (question.verb == "hold" or go.wait(4)) and answer(question)  # noqa: E731
    monkeypatch.setattr(source.scheduler.connector._ledger, "answer", late)
    request = send(decoder, PENGUIN, 100, ticket_for(source, PENGUIN, 100))
    run(
        [decoder, source],
        lambda: decoder.scheduler.connector._reader._tickets[request.request_id].state == "confirming",
    )
    step(decoder)
    assert request.answer is None
    go.set()
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert (request.loaded, unused(decoder)) == (99, {})


def test_a_router_need_pass_on_nothing_but_vllms_own_fields(server):
    source, decoder = server(), server()
    ticket = without_count(ticket_for(source, PENGUIN, 100))
    assert not any("kvpack" in key for key in ticket)
    requests = [send(decoder, word, 100, ticket) for word in (TOMATO, PENGUIN)]
    assert answers([decoder, source], *requests) == [{TOMATO}, {PENGUIN}]
    assert [each.loaded for each in requests] == [0, 99]


@pytest.mark.parametrize("field", ["remote_block_ids", "remote_port", "remote_host"])
def test_a_damaged_ticket_is_mended_or_not_used(server, log, field):
    source, decoder = server(), server()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as closed:
        port = closed.bind_to_random_port("tcp://127.0.0.1")
    damage = {"remote_block_ids": [[9, 8]], "remote_port": port, "remote_host": "\nforged line"}
    ticket = ticket_for(source, PENGUIN, 100) | {field: damage[field]}
    del ticket["tp_size"]  # so that vLLM sends no heartbeats there
    request = send(decoder, PENGUIN, 100, ticket)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert (request.loaded, sum(unused(decoder).values())) == (
        (99, 0) if field == "remote_block_ids" else (0, 1)
    )
    assert "\nforged" not in log.text


@pytest.mark.parametrize(("first_token", "loaded"), [(2000, 199), (1999, 0)], ids=["same-chat", "other-chat"])
def test_a_prefill_server_reads_an_earlier_turn_back(server, first_token, loaded):
    source, decoder = (server(bidirectional_kv_xfer=True, prefix_caching=False) for _ in range(2))
    turn = send(decoder, PENGUIN, 199, ticket_for(source, PENGUIN, 199))
    answers([decoder, source], turn)
    ticket = decoder.tickets[turn.request_id]
    request = send(source, PENGUIN, 300, ticket, first_token=first_token)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert request.loaded == loaded
    if loaded:
        run([decoder, source], lambda: not holds(decoder, ticket))


def test_a_preempted_request_does_not_read_again(server):
    source, decoder = server(), server()
    request = send(decoder, PENGUIN, 100, ticket_for(source, PENGUIN, 100), max_tokens=20)
    run([decoder, source], lambda: request.answer)
    overwrite(source)
    decoder.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert answers([decoder, source], request) == [{PENGUIN}]
    assert (request.num_preemptions, decoder.loaded_blocks, unused(decoder)) == (1, [2], {})


def test_an_aborted_sibling_frees_nothing_that_another_reads(server):
    source, decoder = server(), server()
    ticket, go = ticket_for(source, PENGUIN, 100), delay_reads(decoder)
    first = send(decoder, PENGUIN, 100, ticket)
    run([decoder], lambda: decoder.loaded_blocks)
    decoder.abort(send(decoder, PENGUIN, 100, ticket))
    step(decoder)
    assert decoder.loaded_blocks == [2]  # a further 0 would tell the peer to free them
    go.set()
    assert answers([decoder, source], first) == [{PENGUIN}]
    assert (first.loaded, unused(decoder)) == (99, {})
    run([decoder, source], lambda: not holds(source, ticket))


def test_a_request_that_is_aborted_in_its_read_lets_the_blocks_go(server):
    source, decoder = server(), server()
    ticket, go = ticket_for(source, PENGUIN, 100), delay_reads(decoder)
    request = send(decoder, PENGUIN, 100, ticket)
    run([decoder], lambda: decoder.loaded_blocks)
    decoder.abort(request)
    go.set()
    run([decoder, source], lambda: not (source.scheduler.requests or decoder.scheduler.requests))


def test_a_cache_that_was_dropped_confirms_no_ticket(server):
    source, decoder = server(), server()
    ticket = ticket_for(source, PENGUIN, 100)
    source.scheduler.reset_connector_cache()
    assert answers([decoder, source], send(decoder, PENGUIN, 100, ticket)) == [{PENGUIN}]
    assert unused(decoder) == {"expired": 1}


def test_a_promise_outlives_the_lease_and_a_reset_of_the_cache(server):
    source, decoder, (request,) = a_lease_that_ends_in_the_read(server, server)
    source.scheduler.reset_connector_cache()
    step(source)
    assert source.scheduler.requests  # which still has its blocks
    assert answers([decoder, source], request) == [{PENGUIN}]


@pytest.mark.parametrize("seconds", [-1e6, 1e6])
def test_the_two_clocks_need_not_agree(server, monkeypatch, seconds):
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + seconds)
    monkeypatch.setattr("kvpack.vllm.tickets.ledger.time", clock)
    for case in (a_lease_that_ends_in_the_read, a_read_that_outlasts_all_patience):
        _, decoder, is_right = play(server, case, "on", "on")
        assert (is_right, unused(decoder)) == (True, CASES[case])


def test_a_malformed_question_does_not_end_the_listener(server):
    source, decoder = server(), server()
    ticket = ticket_for(source, PENGUIN, 100)
    channel = wire.Channel("127.0.0.1", ticket["remote_port"])
    reply = channel.ask(("too", "short"))
    run([], lambda: channel.wait(reply) == "unreachable")
    request = send(decoder, PENGUIN, 100, ticket)
    answers([decoder, source], request)
    assert request.loaded == 99


def test_both_sides_forget_what_is_over(server):
    source, decoder = server(), server()
    for index in range(20):
        ticket = ticket_for(source, PENGUIN, 20, first_token=index)
        requests = [send(decoder, PENGUIN, 20, ticket, first_token=index + other) for other in (0, 0, 1)]
        answers([decoder, source], *requests)
    run([decoder, source], lambda: not source.scheduler.requests)
    step(decoder)

    def held(owner):
        return {
            name: len(each) for name, each in vars(owner).items() if isinstance(each, dict | set) and each
        }

    tickets = decoder.scheduler.connector._reader
    assert held(tickets) == {"_channels": 1}
    assert held(*tickets._channels.values())["_pending"] <= 4  # the last words to the peer are not waited for
    assert [held(each.scheduler.connector._ledger) for each in (source, decoder)] == [{"_digests": 1}] * 2
    assert decoder.worker._receiver.loads == {}
