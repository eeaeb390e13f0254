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
from hand_offs import (
    BUFFERED,
    GDN,
    GEMMA,
    GPU,
    MAMBA,
    OTHER_LAYOUT,
    STOCK_CPU,
    THROUGH_NIXL,
    hand_off,
    hybrid_is_right,
    is_right,
    metrics,
    prefill,
    window_is_right,
)
from nodes import write_model
from prompts import PENGUIN, answers, holds, overwrite, run, send, ticket_for

from kvpack.vllm import handshake
from kvpack.vllm.nixl import conversion, host_buffer, shared_memory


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
    source, decoder = node(**BUFFERED | peer), node()
    for num_tokens in (33, 97, 130, 330):
        layers = hand_off(source, decoder, "rocm" if "backend" in peer else "plain", num_tokens)
        assert is_right(layers, num_tokens), num_tokens
    assert decoder.loaded_blocks == [1, 2, 2, 4]
    assert_all_shared(source, decoder, 4)
    assert log.text.count("of 64; read from shared memory") == 1
    assert "shares the host buffer" in log.text


def test_another_dtype_is_rounded_on_request(node):
    source, decoder = node(**BUFFERED, dtype="float16"), node(kvpack_convert_dtype=True)
    assert is_right(hand_off(source, decoder, "plain"), computed_in=torch.float16)
    assert_all_shared(source, decoder, 1)


@pytest.mark.parametrize(("theirs", "ours"), [(2, 1), (4, 1), (1, 2), (4, 2)])
def test_ranks_with_other_blocks_and_repeated_heads(node, log, theirs, ours):
    source, decoder = node(**BUFFERED, ranks=theirs, block_size=16), node(ranks=ours)
    assert is_right(hand_off(source, decoder, "plain"))
    assert_all_shared(source, decoder, 1)
    time.sleep(0.05)  # for any notification that comes after the blocks were freed
    source.step()
    assert "unrecognized request" not in log.text


@pytest.mark.parametrize("setting", [{}, THROUGH_NIXL], ids=["shared", "nixl"])
def test_a_ticket_that_miscounts_the_ranks_spoils_no_other(node, log, setting):
    source, decoder = node(**BUFFERED, ranks=2), node(**setting, ranks=2)
    layers = decoder.decode(97, prefill(source, 97, "plain") | {"tp_size": 1}, source)
    assert is_right(layers) if layers else "it has 2 ranks, and the ticket says 1" in log.text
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
    source, decoder = node(**BUFFERED, **layers, **peer, chunk=100), node(**layers)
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
    source, decoder = node(**BUFFERED, **hybrid, **peer), node(**hybrid, ranks=ranks)
    for num_tokens in (30, 200):
        layers = hand_off(source, decoder, "plain", num_tokens)
        assert hybrid_is_right(decoder, layers, num_tokens, is_transposed=hybrid is GDN), num_tokens
    assert_all_shared(source, decoder, 2)


def test_an_aborted_request_only_frees_the_peers_blocks(node):
    source, decoder = node(**BUFFERED, dims=(64,)), node(dims=(64,))
    aborted, ticket = ticket_for(source, PENGUIN, 100), ticket_for(source, PENGUIN, 100)
    decoder.abort(send(decoder, PENGUIN, 100, aborted))  # before any handshake
    run([decoder, source], lambda: not holds(source, aborted))
    decoder.abort(send(decoder, PENGUIN, 100, ticket))
    run([decoder, source], lambda: not holds(source, ticket))
    assert not any(decoder.loaded_blocks)
    assert source.stats
    assert not metrics(source)["nixl_num_kv_expired_reqs_total"]


def test_one_server_feeds_every_kind_of_decoder(node):
    source, near, far = node(**BUFFERED), node(), node(**THROUGH_NIXL)
    for decoder, tail in [(near, 0), (far, 0), (node(**STOCK_CPU), torch.nan)]:
        assert is_right(hand_off(source, decoder, "plain"), tail=tail)
    assert (ways(near), ways(far)) == ({"shared_memory": 1}, {"nixl": 1})


@pytest.mark.parametrize("peer", [GPU, BUFFERED | THROUGH_NIXL], ids=["no-buffer", "private"])
def test_a_peer_that_shares_nothing_is_read_through_nixl(node, log, peer):
    source, other, decoder = node(**peer), node(**BUFFERED), node(prefix_caching=False)
    for each in (source, other, source):
        assert is_right(hand_off(each, decoder, "plain"))
    assert ways(decoder) == {"nixl": 2, "shared_memory": 1}
    assert log.text.count("through NIXL, since it shares no host buffer") == 1


@pytest.mark.parametrize(
    ("forge", "why"),
    [
        (lambda seal, text, other: (2**31 - 1, text), "it is on another host"),
        (lambda seal, text, other: (json.loads(text)[0], text), "it is on another host"),
        (lambda seal, text, other: (seal, text.replace("], 0]", "], 64]")), "is not its own"),
        (lambda seal, text, other: other, "is not its own"),
    ],
    ids=["no-seal", "not-a-seal", "altered", "another-servers"],
)
def test_a_description_that_is_not_sealed_here_opens_nothing(node, log, monkeypatch, forge, why):
    source, decoder = node(**BUFFERED), node()
    other = handshake.decode(node(**BUFFERED).worker.get_handshake_metadata())["kvpack"]["shared_buffer"]

    def forged(payload):
        fields = decode(payload)
        fields["kvpack"]["shared_buffer"] = forge(*fields["kvpack"]["shared_buffer"], other)
        return fields

    decode = handshake.decode
    monkeypatch.setattr(handshake, "decode", forged)
    monkeypatch.setattr(shared_memory, "_attach", attach := mock.Mock(wraps=shared_memory._attach))
    assert is_right(hand_off(source, decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
    assert why in log.text
    assert all(call.args[1] == 32 for call in attach.call_args_list)


SHAPE, STRIDES, OFFSET = range(3)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        (OFFSET, lambda offset: offset + (1 << 30)),
        (OFFSET, lambda _: -1),
        (STRIDES, lambda strides: [1 << 62, *strides[1:]]),
        (SHAPE, lambda shape: [1 << 20, *shape[1:]]),
        (SHAPE, lambda shape: [shape[0], 1, *shape[2:]]),
        (SHAPE, lambda shape: [*shape[:2], 32, shape[3]]),
        (SHAPE, lambda shape: [*shape[:3], 64]),
    ],
    ids=["past-the-end", "before-the-start", "overflow", "blocks", "heads", "tokens", "row"],
)
def test_even_a_sealed_description_is_checked(node, log, monkeypatch, field, change):
    def dumps(value):
        for layer in value[3] if len(value) == 4 else ():
            value[3][layer] = [change(it) if at == field else it for at, it in enumerate(value[3][layer])]
        return json.dumps(value)

    monkeypatch.setattr(shared_memory, "json", mock.Mock(dumps=dumps, loads=json.loads))
    source, decoder = node(**BUFFERED), node()
    assert is_right(hand_off(source, decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
    assert "through NIXL, since" in log.text


def test_another_models_heads_are_not_taken(node, log, tmp_path):
    named = {"kvpack_checkpoint": "on purpose"}
    source, decoder = node(write_model(tmp_path, heads=4), **BUFFERED, **named), node(**named)
    assert decoder.decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "its ranks hold 1 x 4, not 1 x 2" in log.text


def test_blocks_outside_the_buffer_fail_only_their_request(node):
    source, decoder = node(**BUFFERED), node()
    for block in (64, -2):
        ticket = prefill(source, 97, "plain")
        record = source.scheduler.connector._ledger._records[ticket["remote_request_id"]]
        record.promise.fields["remote_block_ids"] = [[1, block]]
        assert decoder.decode(97, ticket, source) is None
    assert is_right(hand_off(source, decoder, "plain"))


def test_blocks_that_were_reused_during_the_read_are_not_served(node, monkeypatch):
    source, decoder = node(**BUFFERED, dims=(64,)), node(dims=(64,))
    source.scheduler.connector._ledger._grace_seconds = 0
    ticket, convert = ticket_for(source, PENGUIN, 100), conversion.SameHostConversion.run

    def stalled(*args):
        source.worker.connector_worker._reqs_to_send[ticket["remote_request_id"]] = 0  # the lease ends
        run([source], lambda: not holds(source, ticket))
        overwrite(source)
        for buffer in source.worker.connector_worker.host_xfer_buffers.values():
            buffer.fill_(7)
        return convert(*args)

    monkeypatch.setattr(conversion.SameHostConversion, "run", stalled)
    assert answers([decoder, source], send(decoder, PENGUIN, 100, ticket)) == [{PENGUIN}]
    assert metrics(decoder)["kvpack_unused_tickets_total freed_in_read"] == 1


def read_only_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "/SYSV" in line and " r--s " in line}


def end_the_seal(source):
    """All that a decoder sees of its end. The segments' own tests kill a real process."""
    del source.worker._shared._seal


def test_an_idle_decoder_lets_go_of_a_peer_that_has_ended(node, monkeypatch):
    monkeypatch.setattr(conversion, "_WATCH_SECONDS", 0.01)
    source, decoder, before = node(**BUFFERED), node(), read_only_segments()
    assert is_right(hand_off(source, decoder, "plain"))
    (buffer,) = read_only_segments() - before
    end_the_seal(source)
    run([], lambda: buffer not in read_only_segments())
    assert is_right(hand_off(node(**BUFFERED), decoder, "plain", 200), 200)


def test_a_refused_peers_buffer_is_not_kept(node):
    source, decoder, before = (
        node(**BUFFERED, **GEMMA, block_size=16),
        node(**GEMMA),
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

    source, decoder, before = node(**BUFFERED), node(), read_only_segments()
    assert is_right(hand_off(source, decoder, "plain"))
    run([], lambda: resident_kib() == [("6144", "6144")])


def test_a_peer_that_comes_back_under_its_id_is_met_afresh(node, monkeypatch):
    monkeypatch.setattr("uuid.uuid4", mock.Mock(return_value=mock.Mock(__str__=lambda _: "one", hex="one")))
    first, second = node(**BUFFERED), node(**BUFFERED)
    monkeypatch.undo()
    monkeypatch.setattr(conversion, "_watch", lambda *_: None)  # so that only the read can notice
    decoder = node(prefix_caching=False)
    assert first.worker.engine_id == second.worker.engine_id
    assert is_right(hand_off(first, decoder, "plain", 30), 30)
    end_the_seal(first)
    assert is_right(hand_off(second, decoder, "plain"))
    assert ways(decoder) == {"shared_memory": 2}


V2 = {"memory.max": 1 << 30, "memory.current": (1 << 30) - 4096, "memory.stat": "inactive_file {}"}
V1 = {"memory/memory.limit_in_bytes": 1 << 30, "memory/memory.usage_in_bytes": (1 << 30) - 4096}
V1 |= {"memory/memory.stat": "total_inactive_file {}"}


@pytest.mark.parametrize("files", [V1, V2], ids=["cgroup-v1", "cgroup-v2"])
def test_a_containers_other_processes_leave_no_room_but_its_files_do(node, monkeypatch, tmp_path, files):
    def start(bytes_of_files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".format(bytes_of_files))
        return node(**BUFFERED)

    monkeypatch.setattr(host_buffer, "_CGROUP", tmp_path)
    with pytest.raises(ValueError, match=r"cannot allocate a host buffer .* are lacking.* memory limit"):
        start(0)
    assert start(1 << 29)


def test_ranks_that_take_the_room_meanwhile_stop_the_server(node, monkeypatch):
    rooms = (mock.Mock(available=size) for size in (6 << 20, 6 << 20, 1 << 20))
    monkeypatch.setattr(host_buffer, "psutil", mock.Mock(virtual_memory=rooms.__next__))
    monkeypatch.setattr(host_buffer, "_PIECE_PAGES", 256)
    with pytest.raises(ValueError, match="cannot allocate a host buffer"):
        node(**BUFFERED)


def test_a_host_that_allows_no_shared_memory_gets_nixl(node, log, monkeypatch):
    monkeypatch.setattr(shared_memory._libc, "shmget", lambda *_: -1)
    decoder = node()
    assert is_right(hand_off(node(**BUFFERED), decoder, "plain"))
    assert ways(decoder) == {"nixl": 1}
    assert "see kernel.shmmax" in log.text


@pytest.mark.parametrize("setting", [{}, THROUGH_NIXL], ids=["shared", "private"])
def test_a_core_dump_leaves_the_buffer_out(node, setting):
    address = (
        node(**BUFFERED, **setting).worker.connector_worker.host_xfer_buffers["layers.0.attn"].data_ptr()
    )
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16)]
    assert "dd" in flags.split()
