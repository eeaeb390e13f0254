"""A release that nobody has seen: each name and each field of the handshake is taken away in turn."""

import contextlib
import pkgutil

import pytest
import stand_in_device
import torch
from caches import Full, State, Window
from declared import DECLARED
from hand_offs import BUFFERED, GPU, OTHER_LAYOUT, STOCK_CPU, hand_off, is_right, metrics, window_is_right
from prompts import PENGUIN, TOMATO, answers, send, ticket_for
from renaming import fields_of, hide_attribute, hide_field

from kvpack.vllm._adapter import names
from kvpack.vllm._connector import protections
from kvpack.vllm._connector.protections import (
    ANNOUNCEMENT,
    BLOCK_SIZE,
    CONFIRMING,
    CONVERSION,
    HOST_BUFFER,
    HYBRIDS,
    LOST_CHUNKS,
    OTHER_CONNECTORS,
    PACKED_PEERS,
    PEERS,
    QUIET_REFUSALS,
    READ_BACK,
    STOCK_DTYPE,
    TICKETS,
    WINDOW_EDGE,
)
from kvpack.vllm._connector.scheduler import Scheduler
from kvpack.vllm._connector.worker import Worker

NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
AGENT, PAYLOAD = f"{NIXL}.metadata:NixlAgentMetadata", f"{NIXL}.metadata:NixlHandshakePayload"

# What is off without each. Anything else must leave all on.
WITHOUT_NAMES = {
    names.Factory: {PEERS},
    names.SideChannel: {PEERS, CONVERSION, TICKETS},
    names.Hash: {STOCK_DTYPE},
    names.Handshakes: {PEERS, CONVERSION},
    names.Agents: {CONVERSION, PACKED_PEERS},
    names.Failures: {QUIET_REFUSALS},
    names.Remote: {CONVERSION},
    names.Transfer: {CONVERSION, LOST_CHUNKS},
    names.Counts: {CONVERSION},
    names.Listener: {CONFIRMING},
    names.Reads: {CONVERSION},
    names.Arrivals: {CONVERSION},
    names.Buffering: {READ_BACK},
    names.Classes: {OTHER_CONNECTORS},
    names.Copy: {HOST_BUFFER},
    names.HostBuffer: {HOST_BUFFER},
    names.Syncs: {HOST_BUFFER},
    names.Saves: {LOST_CHUNKS},
    names.StepSaves: {HOST_BUFFER, LOST_CHUNKS},
    names.Backoff: {WINDOW_EDGE},
}
# By the hook's tests, and by those of shared memory, stores, pushes and GPUs.
TAKEN_AWAY_ELSEWHERE = (names.CpuAttention, names.Notices, names.RemoteRequest, names.Agent)
TAKEN_AWAY_ELSEWHERE += (names.BlockHashes, names.Pushes, names.StepLoads)
WITHOUT_PUBLIC = {
    (f"{NIXL}:NixlConnector", "connector_worker"): {PEERS, CONVERSION, HOST_BUFFER},
    (f"{NIXL}:NixlConnector", "connector_scheduler"): {CONFIRMING, LOST_CHUNKS, READ_BACK, WINDOW_EDGE},
    ("vllm.v1.kv_cache_interface:KVCacheConfig", "kv_cache_groups"): {
        HYBRIDS,
        CONVERSION,
        HOST_BUFFER,
        LOST_CHUNKS,
        WINDOW_EDGE,
    },
    ("vllm.config:CompilationConfig", "static_forward_context"): {
        ANNOUNCEMENT,
        PEERS,
        CONVERSION,
        HOST_BUFFER,
    },
    ("caches:Attention", "isa"): {CONVERSION},
}
WITHOUT_FIELD = {
    "agent_metadata_bytes": {ANNOUNCEMENT, PEERS, CONVERSION},
    "attn_backend_name": {PEERS, CONVERSION},
    "compatibility_hash": {STOCK_DTYPE},
    "block_size": {BLOCK_SIZE, CONVERSION},
    "physical_blocks_per_group": {BLOCK_SIZE, CONVERSION},
    "physical_blocks_per_logical_kv_block": {BLOCK_SIZE, CONVERSION},
}


def named_at_startup(log):
    line = " ".join(message for message in log.messages if message.startswith("kvpack runs without"))
    return {
        text
        for name, text in vars(protections).items()
        if name.isupper() and isinstance(text, str) and f" {text} (" in line
    }


def check_hand_offs(node, log, expected):
    """Each ends in the right bytes or a refusal, unless the server said at startup that it cannot tell."""
    local = {"groups": [Window(), Full()], "dims": (64,), "prefix_caching": False}
    decoder, windowed = node(), node(**local)
    off = named_at_startup(log)
    assert off == expected

    def check(source, layout, num_tokens, *excuses, own=decoder, must_refuse=False):
        layers = hand_off(source, own, layout, num_tokens)
        if not off & {PEERS, *excuses}:
            assert layers or must_refuse or CONVERSION in off
            tail = torch.nan if CONVERSION in off else 0
            assert layers is None or (not must_refuse and is_right(layers, num_tokens, tail))
        own.scheduler.reset_prefix_cache()

    check(node(**GPU), "plain", 63)
    check(node(), "native", 63)
    check(node(**GPU | {"kvpack": "on"}, dtype="float16"), "plain", 63, must_refuse=True)
    check(node(**GPU, dtype="float16"), "plain", 63, STOCK_DTYPE, must_refuse=True)
    check(node(**GPU, block_size=128, kernel_block_size=64), "plain", 63, BLOCK_SIZE)
    check(node(block_size=32), "native", 128, BLOCK_SIZE, own=node())
    check(node(**BUFFERED, chunk=40), "plain", 128, LOST_CHUNKS)
    with contextlib.suppress(ValueError):  # a server that cannot say that it packs does not start
        check(node(**BUFFERED, kvpack_send_layout=OTHER_LAYOUT), "plain", 128)

    if (layers := hand_off(node(**local), windowed, "native", 213)) and not off & {PEERS, WINDOW_EDGE}:
        assert layers[0][0].isfinite().all()
        assert CONVERSION in off or window_is_right(layers[:1], 212, 63)
    if not off & {PEERS, HYBRIDS}:
        state, wide = ({"groups": [Full(), State(width=n)], "prefix_caching": False} for n in (3, 5))
        assert hand_off(node(**STOCK_CPU, **wide), node(**state), "native") is None
    if not off & {PEERS, TICKETS, CONFIRMING}:
        source, reader = node(dims=(64,)), node(dims=(64,))
        request = send(reader, TOMATO, 100, ticket_for(source, PENGUIN, 100))
        assert answers([source, reader], request) == [{TOMATO}]
    if off != {PEERS}:  # where kvpack has no connector at all
        assert sum(count for name, count in metrics(decoder).items() if name.startswith("kvpack_info")) == 1


@pytest.fixture(autouse=True)
def _unseen(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with stand_in_device.installed():
        yield


@pytest.mark.parametrize(
    ("declared", "name"),
    [each for each in DECLARED if each[0] not in TAKEN_AWAY_ELSEWHERE],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_without_a_private_name(node, log, monkeypatch, declared, name):
    hide_attribute(monkeypatch, declared.at, name)
    check_hand_offs(node, log, WITHOUT_NAMES[declared])


@pytest.mark.parametrize(("path", "name"), WITHOUT_PUBLIC)
def test_without_a_public_name(node, log, monkeypatch, path, name):
    hide_attribute(monkeypatch, path, name)
    check_hand_offs(node, log, WITHOUT_PUBLIC[path, name])


@pytest.mark.parametrize(
    ("path", "name"), [(path, name) for path in (PAYLOAD, AGENT) for name in fields_of(path)]
)
def test_without_a_field_of_the_handshake(node, log, monkeypatch, path, name):
    hide_field(monkeypatch, path, name)
    check_hand_offs(node, log, WITHOUT_FIELD.get(name, set()))


@pytest.mark.parametrize("name", [*fields_of(AGENT), "kvpack_dtypes", "kvpack_layers", "kvpack_backends"])
def test_a_peer_that_alone_lacks_a_field(node, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr("kvpack.vllm._adapter.cache.find_layout", lambda *_: OTHER_LAYOUT)
        source = node(block_size=32, unsaid=name)
    layers = hand_off(source, node(), OTHER_LAYOUT)
    assert layers is None or is_right(layers)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("register_kv_caches", set(protections.IN_WORKER)),
        ("get_handshake_metadata", set(protections.IN_WORKER)),
        ("bind_kv_cache_manager", set(protections.IN_SCHEDULER)),
        ("get_transfer_results", {CONVERSION, CONFIRMING, TICKETS}),
        ("update_connector_output", {CONFIRMING, TICKETS}),
        ("build_connector_worker_meta", {CONFIRMING, TICKETS}),
        ("on_new_request", {TICKETS, WINDOW_EDGE}),
    ],
)
def test_a_release_without_a_public_method_says_so(node, log, monkeypatch, method, expected):
    for base in pkgutil.resolve_name(f"{NIXL}:NixlConnector").mro():
        if method in vars(base):
            monkeypatch.delattr(base, method)
    with contextlib.suppress(AttributeError):  # the tests' own engine still calls it
        node()
    assert named_at_startup(log) == expected


def test_a_scheduler_that_is_never_given_its_manager_still_steps(node, monkeypatch):
    monkeypatch.setattr(Scheduler, "bind_kv_cache_manager", lambda *_: None)
    assert is_right(hand_off(node(**GPU), node(), "plain"))


def test_a_cache_of_another_shape_is_named(node, log, monkeypatch):
    register = Worker.register_kv_caches
    monkeypatch.setattr(
        Worker,
        "register_kv_caches",
        lambda self, caches: register(self, {name: cache[:, None] for name, cache in caches.items()}),
    )
    node(dims=(64,))
    assert named_at_startup(log) == set(protections.IN_WORKER)


def test_strict_does_not_start_without_a_protection(node, monkeypatch):
    monkeypatch.undo()
    hide_attribute(monkeypatch, names.Hash.at, "compute_nixl_compatibility_hash")
    with pytest.raises(RuntimeError, match=f"strict, but kvpack would run without {STOCK_DTYPE}"):
        node(kvpack="strict")
