"""What an operator sees: startup, strict mode, untested releases, the log and the metrics."""

import copy
import logging
import os
import types
from unittest import mock

import pytest
import vllm
from declared import DECLARED, exists
from hand_offs import GPU, STOCK_CPU, hand_off, is_right, metrics, prefill, without_count
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.engine.arg_utils import EngineArgs

import kvpack
from kvpack.vllm import register
from kvpack.vllm._adapter import names
from kvpack.vllm._connector import startup
from kvpack.vllm._connector.metrics import Metrics
from kvpack.vllm._connector.scheduler import Scheduler
from kvpack.vllm._connector.worker import Worker

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
STORAGE = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
BY_PATH = NIXL | {"kv_connector_module_path": "vllm.distributed.kv_transfer.kv_connector.v1.nixl"}
BOTH = NIXL | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL, STORAGE]}}


@pytest.fixture
def configure(model, monkeypatch):
    """What a server does first."""
    monkeypatch.setattr("vllm.plugins.plugins_loaded", True)
    monkeypatch.setattr("vllm.logger.dictConfig", lambda _: None)  # which would drop the test's handler
    startup._greet.cache_clear()

    def configure(mode, transfer=None, is_cpu=True):
        with (
            mock.patch.dict(os.environ, KVPACK_VLLM=mode),
            mock.patch.dict(KVConnectorFactory._registry),
            mock.patch("kvpack.vllm._fixes.slow_packer.install"),
            mock.patch.object(startup, "current_platform", mock.Mock(is_cpu=lambda: is_cpu)),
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


@pytest.mark.parametrize("layout", ["plain", "native"])
@pytest.mark.parametrize("transfer", [STORAGE, BOTH], ids=["alone", "inherited"])
def test_strict_starts_with_a_store_whose_layout_is_stated(configure, log, transfer, layout):
    keys = copy.deepcopy(transfer.get("kv_connector_extra_config", {})) | {"kvpack_store_layout": layout}
    configure("strict", transfer | {"kv_connector_extra_config": keys})
    assert lines(log, logging.WARNING) == []


def test_a_stated_layout_does_not_vouch_for_nixl_by_module_path(configure):
    with pytest.raises(RuntimeError, match="not in charge"):
        configure("strict", BY_PATH | {"kv_connector_extra_config": {"kvpack_store_layout": "native"}})


def test_a_store_layout_must_be_one_of_two(configure):
    with pytest.raises(ValueError, match="kvpack_store_layout is 'vec', and must be 'plain' or 'native'"):
        configure("on", STORAGE | {"kv_connector_extra_config": {"kvpack_store_layout": "vec"}})


@pytest.mark.parametrize(
    ("transfer", "name"),
    [(STORAGE, "ExampleConnector"), (BOTH, "ExampleConnector"), (BY_PATH, "nixl.NixlConnector")],
)
def test_another_connector_is_named(configure, log, transfer, name):
    configure("on", transfer)
    (warning,) = lines(log, logging.WARNING)
    assert f"{name} loads" in warning
    assert "Set kvpack_store_layout" in warning
    with pytest.raises(RuntimeError, match=f"KVPACK_VLLM is strict, but .*{name}"):
        configure("strict", transfer)


def test_a_gpu_may_have_another_connector_beside_nixl(configure, log):
    configure("strict", BOTH, is_cpu=False)
    assert lines(log, logging.WARNING) == []


def test_strict_needs_a_connector(configure):
    with pytest.raises(RuntimeError, match=r"not in charge.*no connector"):
        configure("strict")


def test_strict_needs_to_convert(node):
    with pytest.raises(RuntimeError, match=r"would run without conversion.* \(the scheduler's block size"):
        node(kvpack="strict", block_size=128, kernel_block_size=64)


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


@pytest.mark.parametrize("version", ["0.30.0+cpu", "0.35.1rc1.dev900", "0.99.0"])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_an_untested_release_warns_or_stops(configure, monkeypatch, log, version, is_cpu):
    monkeypatch.setattr("vllm.__version__", version)
    configure("on", NIXL, is_cpu)
    (warning,) = lines(log, logging.WARNING)
    assert f"On {version} its connector does what it can" in warning
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.31 to"):
        configure("strict", NIXL, is_cpu)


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
        assert decoder.decode(97, without_count(prefill(short, 60, "plain")), short) is None
    assert metrics(decoder)["nixl_num_failed_transfers_total"] == 3
    for source in others * 3:
        assert hand_off(source, decoder, "plain") is None

    counts = metrics(decoder)
    assert [counts[f"kvpack_refused_requests_total {reason}"] for reason in ("length", "dtype")] == [3, 6]
    assert counts["nixl_num_failed_transfers_total"] >= 9
    assert [" To fix it, " in line for line in lines(log, logging.ERROR)] == [True] * 3
    assert not any(record.exc_info for record in log.records)


def test_a_load_that_kvpack_did_not_see_is_logged_and_counted(node, log):
    source, decoder = node(**GPU), node()
    del decoder.worker.connector_worker._read_blocks_for_req  # as if vLLM had found another way to read
    assert hand_off(source, decoder, "plain") is None
    (line,) = lines(log, logging.ERROR)
    assert "vLLM read them without kvpack's knowledge" in line
    counts = metrics(decoder)
    assert counts["kvpack_refused_requests_total error"] == counts["nixl_num_failed_transfers_total"] == 1


def test_the_dtype_of_a_stock_peer_is_found_without_touching_vllms_version(node, monkeypatch, log):
    class Guarded(types.ModuleType):
        def __setattr__(self, name, value):
            assert name != "__version__"
            super().__setattr__(name, value)

    monkeypatch.setattr(vllm, "__class__", Guarded)
    assert hand_off(node(**GPU, dtype="float16"), node(), "plain") is None
    assert "they hold float16" in log.text


def test_no_two_parts_of_the_wrapper_override_one_method():
    methods = [name for part in (Metrics, Scheduler, Worker) for name in vars(part) if name[0] != "_"]
    assert len(methods) == len(set(methods))
    assert [name for name in methods if name not in dir(KVConnectorBase_V1) + dir(SupportsHMA)] == []


def test_vllm_has_every_name_that_the_adapter_declares():
    assert [name for each, name in DECLARED if not exists(each.at, name)] == []
    assert not exists(names.Reads.at, "_failed_recv")
    assert not exists("vllm.absent:Worker", "_failed_recv_reqs")
