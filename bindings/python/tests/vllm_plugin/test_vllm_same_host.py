"""Blocks that a decoder reads from a peer's shared host buffer. The expected bytes are those of vLLM's op."""

import json
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import stand_in_device
import torch
from caches import Full, Window
from declared import DECLARED
from hand_offs import (
    ANNOUNCING_GPU,
    BUFFERED,
    GDN,
    GEMMA,
    GPU,
    MAMBA,
    OTHER_LAYOUT,
    STOCK_CPU,
    hand_off,
    hybrid_is_right,
    is_right,
    metrics,
    prefill,
    window_is_right,
)
from nodes import write_model
from prompts import PENGUIN, answers, holds, overwrite, run, send, ticket_for
from renaming import hide_attribute

from kvpack.vllm._adapter import handshake, names
from kvpack.vllm._handoff import same_host, segment, shared_buffer

NEAR = {"kvpack_same_host": True}
SHARING = BUFFERED | NEAR


@pytest.fixture(autouse=True)
def _device():
    with stand_in_device.installed():
        yield


def ways(decoder):
    """How many requests came each way."""
    counts = {}
    for name, count in metrics(decoder).items():
        if name.startswith("kvpack_peer_requests_total"):
            counts[name.split()[-1]] = counts.get(name.split()[-1], 0) + count
    return counts


def assert_all_shared(source, decoder, count):
    assert ways(decoder) == {"shared_memory": count}
    assert not metrics(decoder)["nixl_bytes_transferred_count"]
    deadline = time.monotonic() + 10  # well within the lease, so only a notification frees the blocks
    while source.scheduler.requests:
        assert time.monotonic() < deadline
        source.step()


@pytest.mark.parametrize(
    "peer",
    [
        {"chunk": 40},
        {"block_size": 16},
        {"block_size": 48},
        {"block_size": 256},
        {"block_size": 128, "kernel_block_size": 32},
        {"order": "LBNHC", "block_size": 128},
        {"kvpack_send_layout": OTHER_LAYOUT, "block_size": 128},
        {"backend": "ROCM_ATTN", "block_size": 128},
    ],
    ids=str,
)
def test_any_blocks_with_and_without_a_prefix_cache_hit(node, log, peer):
    source, decoder = node(**SHARING | peer), node(**NEAR)
    for num_tokens in (33, 97, 130, 330):
        layers = hand_off(source, decoder, "rocm" if "backend" in peer else "plain", num_tokens)
        assert is_right(layers, num_tokens), num_tokens
    assert decoder.loaded_blocks == [1, 2, 2, 4]
    assert_all_shared(source, decoder, 4)
    assert log.text.count("of 64; read from shared memory") == 1
    assert "shares the host buffer" in log.text


def test_another_dtype_is_rounded_on_request(node):
    source, decoder = node(**SHARING, dtype="float16"), node(**NEAR, kvpack_convert_dtype=True)
    assert is_right(hand_off(source, decoder, "plain"), computed_in=torch.float16)
    assert_all_shared(source, decoder, 1)


@pytest.mark.parametrize(("theirs", "ours"), [(2, 1), (4, 1), (1, 2), (4, 2)])
def test_ranks_with_other_blocks_and_repeated_heads(node, log, theirs, ours):
    source, decoder = node(**SHARING, ranks=theirs, block_size=16), node(**NEAR, ranks=ours)
    assert is_right(hand_off(source, decoder, "plain"))
    assert_all_shared(source, decoder, 1)
    time.sleep(0.05)  # for any notification that comes after the blocks were freed
    source.step()
    assert "unrecognized request" not in log.text


@pytest.mark.parametrize("setting", [NEAR, {}], ids=["shared", "nixl"])
def test_a_ticket_that_miscounts_the_ranks_spoils_no_other(node, log, setting):
    source, decoder = node(**SHARING, ranks=2), node(**setting, ranks=2)
    assert decoder.decode(97, prefill(source, 97, "plain") | {"tp_size": 1}, source) is None
    assert "it has 2 ranks, and the ticket says 1" in log.text
    assert is_right(hand_off(source, decoder, "plain"))


@pytest.mark.parametrize(
    ("layers", "peer"),
    [
        (GEMMA, {"block_size": 128, "order": "BLHNC"}),
        (GEMMA | {"prefix_caching": False}, {"block_size": 32}),
        ({"groups": [Window(scale=2), Full()], "dims": (128,)}, {}),
    ],
    ids=["larger", "smaller", "unlike-groups"],
)
def test_a_sliding_window_hybrid(node, layers, peer):
    source, decoder = node(**SHARING, **layers, **peer, chunk=100), node(**NEAR, **layers)
    for num_tokens in (97, 290, 400):
        arrived = hand_off(source, decoder, "plain", num_tokens)
        assert window_is_right(arrived, num_tokens, num_tokens - 150), num_tokens
        assert is_right(arrived[-1:], num_tokens), num_tokens
    assert_all_shared(source, decoder, 3)


@pytest.mark.parametrize(
    ("hybrid", "peer", "ranks"),
    [
        (MAMBA, {"block_size": 256, "kernel_block_size": 128}, 1),
        (MAMBA, {"ranks": 2, "block_size": 32}, 1),
        (GDN, {"ranks": 2, "block_size": 32}, 1),
        (GDN, {}, 2),
    ],
    ids=["mamba", "mamba-joined", "gdn-joined", "gdn-divided"],
)
def test_recurrent_state(node, hybrid, peer, ranks):
    source, decoder = node(**SHARING, **hybrid, **peer), node(**NEAR, **hybrid, ranks=ranks)
    for num_tokens in (30, 200):
        layers = hand_off(source, decoder, "plain", num_tokens)
        assert hybrid_is_right(decoder, layers, num_tokens, is_transposed=hybrid is GDN), num_tokens
    assert_all_shared(source, decoder, 2)


def test_an_aborted_request_only_frees_the_peers_blocks(node):
    source, decoder = node(**SHARING, dims=(64,)), node(**NEAR, dims=(64,))
    aborted, ticket = ticket_for(source, PENGUIN, 100), ticket_for(source, PENGUIN, 100)
    decoder.abort(send(decoder, PENGUIN, 100, aborted))  # before any handshake
    run([decoder, source], lambda: not holds(source, aborted))
    decoder.abort(send(decoder, PENGUIN, 100, ticket))
    run([decoder, source], lambda: not holds(source, ticket))
    assert not any(decoder.loaded_blocks)
    assert source.stats
    assert not metrics(source)["nixl_num_kv_expired_reqs_total"]


def test_one_server_feeds_every_kind_of_decoder(node):
    source, near, far = node(**SHARING), node(**NEAR), node()
    for decoder, tail in [(near, 0), (far, 0), (node(**STOCK_CPU), torch.nan)]:
        assert is_right(hand_off(source, decoder, "plain"), tail=tail)
    assert (ways(near), ways(far)) == ({"shared_memory": 1}, {"nixl": 1})


@pytest.mark.parametrize(
    "peer", [GPU, ANNOUNCING_GPU | NEAR, BUFFERED], ids=["stock", "no-buffer", "private"]
)
def test_a_peer_that_shares_nothing_is_read_through_nixl(node, log, peer):
    source, other, decoder = node(**peer), node(**SHARING), node(**NEAR, prefix_caching=False)
    for each in (source, other, source):
        assert is_right(hand_off(each, decoder, "plain"))
    assert ways(decoder) == {"nixl": 2, "shared_memory": 1}
    assert log.text.count("to NIXL, since it shares no memory") == 1
    assert ("kvpack_same_host has no effect" in log.text) == ("kvpack_same_host" in peer)


def rewrite_handshakes(monkeypatch, change):
    decode = handshake.decode
    monkeypatch.setattr(handshake, "decode", lambda payload: change(decode(payload)))


@pytest.mark.parametrize(
    ("forge", "why"),
    [
        (lambda seal, text, other: (2**31 - 1, text), "it is on another host"),
        (lambda seal, text, other: (json.loads(text)["segment"], text), "it is on another host"),
        (lambda seal, text, other: (seal, text.replace('"offset": 0', '"offset": 64')), "is not its own"),
        (lambda seal, text, other: other, "is not its own"),
        (lambda seal, text, other: "nonsense", "its buffer cannot be read"),
    ],
    ids=["no-seal", "not-a-seal", "altered", "another-servers", "malformed"],
)
def test_a_description_that_is_not_sealed_here_opens_nothing(node, log, monkeypatch, forge, why):
    source, decoder = node(**SHARING), node(**NEAR)
    other = handshake.decode(node(**SHARING).worker.get_handshake_metadata())["kvpack_buffer"]
    rewrite_handshakes(monkeypatch, lambda it: it | {"kvpack_buffer": forge(*it["kvpack_buffer"], other)})
    monkeypatch.setattr(segment, "_attach", attach := mock.Mock(wraps=segment._attach))
    assert is_right(hand_off(source, decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
    assert why in log.text
    assert all(call.args[1] == 32 for call in attach.call_args_list)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("offset", lambda offset: offset + (1 << 30)),
        ("offset", lambda _: -1),
        ("strides", lambda strides: [1 << 62, *strides[1:]]),
        ("shape", lambda shape: [1 << 20, *shape[1:]]),
        ("shape", lambda shape: [shape[0], 1, *shape[2:]]),
        ("shape", lambda shape: [*shape[:2], 32, shape[3]]),
        ("shape", lambda shape: [*shape[:3], 64]),
        ("group", lambda _: 1),
    ],
    ids=["past-the-end", "before-the-start", "overflow", "blocks", "heads", "tokens", "row", "group"],
)
def test_even_a_sealed_description_is_checked(node, log, monkeypatch, field, change):
    def dumps(value):
        for layer in value["layers"].values() if isinstance(value, dict) else ():
            layer[field] = change(layer[field])
        return json.dumps(value)

    monkeypatch.setattr(shared_buffer, "json", mock.Mock(dumps=dumps, loads=json.loads))
    source, decoder = node(**SHARING), node(**NEAR)
    assert is_right(hand_off(source, decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
    assert "its buffer cannot be read" in log.text


def test_another_models_heads_are_not_taken(node, log, tmp_path):
    source, decoder = node(write_model(tmp_path, heads=4), **SHARING), node(**NEAR)
    assert decoder.decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "its ranks hold 1 x 4, not 1 x 2" in log.text


def test_another_models_layers_are_not_taken(node, log):
    assert hand_off(node(**SHARING, dims=(64,) * 4), node(**NEAR), "plain") is None
    assert "it has other layers or cache groups" in log.text


def test_blocks_outside_the_buffer_fail_only_their_request(node, monkeypatch):
    monkeypatch.setattr(
        "kvpack.vllm._fixes.stale_tickets.Tickets.claim", lambda *_: None
    )  # which would see it
    source, decoder = node(**SHARING), node(**NEAR)
    for block in (64, -2):
        ticket = prefill(source, 97, "plain") | {"remote_block_ids": [[1, block]]}
        assert decoder.decode(97, ticket, source) is None
    assert is_right(hand_off(source, decoder, "plain"))


def test_blocks_that_were_reused_during_the_read_are_not_served(node, monkeypatch):
    source, decoder = node(**SHARING, dims=(64,)), node(**NEAR, dims=(64,))
    source.scheduler.connector._ledger._grace_seconds = 0
    ticket, convert = ticket_for(source, PENGUIN, 100), same_host.SameHostConversion._convert

    def stalled(*args):
        source.worker.connector_worker._reqs_to_send[ticket["remote_request_id"]] = 0  # the lease ends
        run([source], lambda: not holds(source, ticket))
        overwrite(source)
        for buffer in source.worker.connector_worker.host_xfer_buffers.values():
            buffer.fill_(7)
        return convert(*args)

    monkeypatch.setattr(same_host.SameHostConversion, "_convert", stalled)
    assert answers([decoder, source], send(decoder, PENGUIN, 100, ticket)) == [{PENGUIN}]
    assert metrics(decoder)["kvpack_unused_tickets_total freed_in_read"] == 1


def read_only_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "/SYSV" in line and " r--s " in line}


def end_the_seal(source):
    """All that a decoder sees of its end. The segments' own tests kill a real process."""
    del source.worker._describe_buffer.func.__self__._seal


def test_an_idle_decoder_lets_go_of_a_peer_that_has_ended(node, monkeypatch):
    monkeypatch.setattr(same_host, "_WATCH_SECONDS", 0.01)
    source, decoder, before = node(**SHARING), node(**NEAR), read_only_segments()
    assert is_right(hand_off(source, decoder, "plain"))
    (buffer,) = read_only_segments() - before
    end_the_seal(source)
    run([], lambda: buffer not in read_only_segments())
    assert is_right(hand_off(node(**SHARING), decoder, "plain", 200), 200)


def test_a_refused_peers_buffer_is_not_kept(node):
    source, decoder, before = (
        node(**SHARING, **GEMMA, block_size=16),
        node(**NEAR, **GEMMA),
        read_only_segments(),
    )
    assert hand_off(source, decoder, "plain") is None
    assert read_only_segments() <= before


def test_all_pages_are_mapped_soon_after_the_handshake(node):
    def resident_kib():
        entries = re.findall(
            r"r--s \S+ \S+ (\d+) +/SYSV.*?Size: +(\d+).*?Rss: +(\d+)",
            Path("/proc/self/smaps").read_text(),
            re.S,
        )
        return [(size, resident) for segment, size, resident in entries if int(segment) not in before]

    source, decoder, before = node(**SHARING), node(**NEAR), read_only_segments()
    assert is_right(hand_off(source, decoder, "plain"))
    run([], lambda: resident_kib() == [("6144", "6144")])


def test_a_peer_that_comes_back_under_its_id_is_met_afresh(node, monkeypatch):
    monkeypatch.setattr("uuid.uuid4", mock.Mock(return_value=mock.Mock(__str__=lambda _: "one", hex="one")))
    first, second = node(**SHARING), node(**SHARING)
    monkeypatch.undo()
    monkeypatch.setattr(same_host, "_watch", lambda *_: None)  # so that only the read can notice
    decoder = node(**NEAR, prefix_caching=False)
    assert first.worker.engine_id == second.worker.engine_id
    assert is_right(hand_off(first, decoder, "plain", 30), 30)
    end_the_seal(first)
    assert is_right(hand_off(second, decoder, "plain"))
    assert ways(decoder) == {"shared_memory": 2}


def test_a_notification_that_fails_loses_no_answer(node, log, monkeypatch):
    source, decoder = node(**SHARING), node(**NEAR)
    failing = mock.Mock(side_effect=RuntimeError("NIXL_ERR_BACKEND"))
    monkeypatch.setattr(decoder.worker.connector_worker.nixl_wrapper, "send_notif", failing)
    assert all(is_right(hand_off(source, decoder, "plain", n), n) for n in (30, 97))
    assert log.text.count("stay until their lease ends") == 1


@pytest.mark.parametrize("limit", ["max", "1000000"])
def test_too_little_memory_stops_the_server(node, monkeypatch, tmp_path, limit):
    monkeypatch.setattr(segment, "_MEMORY_LIMIT", tmp_path / "memory.max")
    segment._MEMORY_LIMIT.write_text(limit)
    if limit == "max":
        monkeypatch.setattr("kvpack.vllm._handoff.host_buffer._in_whole_pages", lambda _: 1 << 50)
    with pytest.raises(ValueError, match=r"host buffer in shared memory .* are available.* memory limit"):
        node(**SHARING)


@pytest.mark.parametrize(
    ("declared", "name"),
    [each for each in DECLARED if each[0] in (names.Notices, names.RemoteRequest, names.Agent)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_release_without_a_name_says_so_and_uses_nixl(node, log, monkeypatch, declared, name):
    source = node(**SHARING)
    hide_attribute(monkeypatch, declared.at, name)
    decoder = node(**NEAR)
    assert "kvpack runs without reading a peer's shared memory" in log.text
    assert is_right(hand_off(source, decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
