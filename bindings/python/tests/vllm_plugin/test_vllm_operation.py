"""What an operator sees: startup, strict mode, untested releases, the log and the metrics."""

import logging
import os
from unittest import mock

import msgspec
import pytest
import torch
from hand_offs import GPU, STOCK_CPU, hand_off, is_right, metrics, prefill
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs

import kvpack
from kvpack.vllm import _handshake, _startup, register

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
STORAGE = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
BY_PATH = NIXL | {"kv_connector_module_path": "vllm.distributed.kv_transfer.kv_connector.v1.nixl"}
BOTH = NIXL | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL, STORAGE]}}


@pytest.fixture
def configure(model, monkeypatch):
    """What a server does first."""
    monkeypatch.setattr("vllm.plugins.plugins_loaded", True)
    monkeypatch.setattr("vllm.logger.dictConfig", lambda _: None)  # which would drop the test's handler
    _startup._greet.cache_clear()

    def configure(mode, transfer=None, is_cpu=True):
        with (
            mock.patch.dict(os.environ, KVPACK_VLLM=mode),
            mock.patch.dict(KVConnectorFactory._registry),
            mock.patch("kvpack.vllm._hook.install"),
            mock.patch.object(_startup, "current_platform", mock.Mock(is_cpu=lambda: is_cpu)),
        ):
            register()
            transfer = transfer and KVTransferConfig(**transfer)
            EngineArgs(model, skip_tokenizer_init=True, kv_transfer_config=transfer).create_engine_config()

    return configure


def lines(log, level):
    return [each.getMessage() for each in log.records if each.name == "vllm.kvpack" and each.levelno == level]


@pytest.mark.parametrize(("mode", "is_cpu"), [("on", True), ("strict", False), ("hook", True)])
def test_each_server_says_once_that_kvpack_is_loaded(configure, log, mode, is_cpu):
    for _ in range(2):
        configure(mode, NIXL, is_cpu)
    (line,) = lines(log, logging.INFO)
    assert line.startswith(f"kvpack {kvpack.__version__} is loaded: mode {mode}, vLLM 0.")
    assert lines(log, logging.WARNING) == []


@pytest.mark.parametrize(
    ("transfer", "name"),
    [(STORAGE, "ExampleConnector"), (BOTH, "ExampleConnector"), (BY_PATH, "nixl.NixlConnector")],
)
def test_another_connector_is_named(configure, log, transfer, name):
    configure("on", transfer)
    (warning,) = lines(log, logging.WARNING)
    assert f"{name} loads" in warning
    with pytest.raises(RuntimeError, match=f"KVPACK_VLLM is strict, but .*{name}"):
        configure("strict", transfer)


def test_a_gpu_may_have_another_connector_beside_nixl(configure, log):
    configure("strict", BOTH, is_cpu=False)
    assert lines(log, logging.WARNING) == []


def test_strict_needs_a_connector(configure):
    with pytest.raises(RuntimeError, match=r"not in charge.*no connector"):
        configure("strict")


def test_strict_needs_to_convert(node):
    with pytest.raises(RuntimeError, match="cannot convert blocks here: the connector pushes"):
        node(kvpack="strict", connector="NixlPushConnector")


@pytest.mark.parametrize(
    ("peer", "layout", "reason", "assurance"),
    [
        (
            STOCK_CPU,
            "native",
            "layout",
            {"kvpack_peer_layout": kvpack.vllm_layout("bf16", block_size=64, key_dim=64)},
        ),
        (GPU | {"backend": "CUSTOM"}, "plain", "backend", {"kvpack_plain_backends": ["CUSTOM"]}),
    ],
)
def test_strict_refuses_what_is_otherwise_taken_on_trust(node, peer, layout, reason, assurance):
    source, trusting, strict = node(**peer), node(), node(kvpack="strict")
    for num_tokens in (63, 97):
        assert is_right(hand_off(source, trusting, layout, num_tokens), num_tokens)
    assert metrics(trusting)[f"kvpack_trusted_peers_total {reason}"] == 1
    assert hand_off(source, strict, layout) is None
    assert metrics(strict)[f"kvpack_refused_requests_total {reason}"] == 1
    assert is_right(hand_off(source, node(kvpack="strict", **assurance), layout))


def test_strict_refuses_an_unknown_dtype(node, monkeypatch, log):
    decoder = node(kvpack="strict")
    with monkeypatch.context() as patch:
        patch.setattr("vllm.__version__", "1.0")
        source = node(**GPU)
    assert hand_off(source, decoder, "plain") is None
    assert "its dtype is unknown" in log.text


@pytest.mark.parametrize("version", ["0.30.0+cpu", "0.36.0rc1"])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_an_untested_release_warns_or_stops(configure, monkeypatch, log, version, is_cpu):
    monkeypatch.setattr("vllm.__version__", version)
    configure("on", NIXL, is_cpu)
    (warning,) = lines(log, logging.WARNING)
    assert f"On {version} it leaves transfers to vLLM" in warning
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.31 to"):
        configure("strict", NIXL, is_cpu)


@pytest.mark.parametrize("first", ["plain", "native"])
def test_an_untested_release_keeps_the_refusals(node, monkeypatch, log, first):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    peers, decoder = {"plain": node(**GPU), "native": node()}, node()
    (second,) = peers.keys() - {first}
    assert is_right(hand_off(peers[first], decoder, first, 63), 63, tail=torch.nan)
    assert hand_off(peers[second], decoder, second, 63) is None
    assert "a second time" in log.text
    assert hand_off(peers["native"], node(backend="FLASH_ATTN"), "native") is None


@pytest.mark.parametrize("step", ["announcement", "announce", "ask"])
def test_an_untested_release_serves_where_its_handshake_cannot_be_read(node, monkeypatch, log, step):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    monkeypatch.setattr(_handshake, step, lambda *_: msgspec.msgpack.decode(b""))
    monkeypatch.setattr("kvpack.vllm._connector.announce", _handshake.announce)
    assert is_right(hand_off(node(**GPU), node(), "plain"), tail=torch.nan)
    assert "cannot read this vLLM's handshake" in log.text


def test_the_info_gauge_needs_no_request(node):
    decoder = node(kvpack="strict")
    assert decoder.scheduler.has_requests()
    decoder.step()
    assert not decoder.scheduler.has_requests()
    layout = kvpack.vllm_layout("bf16", block_size=64, key_dim=64)
    assert (
        metrics(decoder)[f"kvpack_info {kvpack.__version__} {kvpack.selected_backend().name} {layout} strict"]
        == 1
    )


def test_a_refused_peer_fails_no_request_that_needs_nothing_of_it(node):
    gpu, other, decoder = node(**GPU), node(**GPU, dtype="float16"), node()
    assert decoder.decode(64, prefill(gpu, 64, "plain"), gpu)
    decoder.scheduler.connector.connector_scheduler.get_num_new_matched_tokens = lambda *_: (0, False)
    assert hand_off(other, decoder, "plain")
    decoder.worker.connector_worker._handshake_initiation_executor.submit(int).result()
    decoder.step()
    counts = metrics(decoder)
    assert counts["nixl_num_failed_transfers_total"] > counts["kvpack_refused_requests_total dtype"] == 0


def test_conversions_are_counted(node):
    gpu, cpu, decoder = node(**GPU), node(), node(prefix_caching=False)
    assert is_right(hand_off(gpu, decoder, "plain", 200), 200)
    assert is_right(hand_off(cpu, decoder, "native", 200), 200)
    counts, block_bytes = metrics(decoder), sum(cache[0].nbytes for cache in decoder.caches.values())
    assert counts["kvpack_converted_requests_total"] == counts["kvpack_conversion_seconds_count"] == 2
    assert counts["kvpack_converted_bytes_total"] == (4 + 1) * block_bytes  # of the second, only its tail
    assert counts["kvpack_conversion_seconds_sum"] > 0
    assert counts["kvpack_refused_requests_total dtype"] == counts["nixl_num_failed_transfers_total"] == 0


def test_refusals_are_all_counted_and_logged_once_for_each_peer(node, log):
    decoder, short, others = node(), node(**GPU), [node(**GPU, dtype="float16") for _ in range(2)]
    for _ in range(3):
        assert decoder.decode(97, prefill(short, 70, "plain"), short) is None
    assert metrics(decoder)["nixl_num_failed_transfers_total"] == 3
    for source in others * 3:
        assert hand_off(source, decoder, "plain") is None

    counts = metrics(decoder)
    assert [counts[f"kvpack_refused_requests_total {reason}"] for reason in ("length", "dtype")] == [3, 6]
    assert counts["nixl_num_failed_transfers_total"] >= 9
    assert [" To fix it, " in line for line in lines(log, logging.ERROR)] == [True] * 3
    assert not any(record.exc_info for record in log.records)
