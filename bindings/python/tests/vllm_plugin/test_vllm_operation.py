"""What an operator sees: startup, strict mode, untested releases, the log and the metrics."""

import copy
import logging
import os
import re
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace
from unittest import mock

import pytest
import vllm
from caches import RELEASE
from hand_offs import GPU, hand_off, is_right, metrics
from nodes import unregistered
from vllm.config import KVTransferConfig, ModelConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.engine.arg_utils import EngineArgs
from weights import with_one_number_changed

import kvpack
from kvpack.vllm import compat, register, startup
from kvpack.vllm.metrics import Metrics
from kvpack.vllm.nixl.scheduler import NixlScheduler
from kvpack.vllm.nixl.worker import NixlWorker

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
STORAGE = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
BY_PATH = NIXL | {"kv_connector_module_path": "vllm.distributed.kv_transfer.kv_connector.v1.nixl"}
BOTH = NIXL | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL, STORAGE]}}


@pytest.fixture
def configure(model, monkeypatch):
    """What a server does first."""
    monkeypatch.setattr("vllm.plugins.plugins_loaded", True)
    monkeypatch.setattr("vllm.logger.dictConfig", lambda _: None)  # which would drop the test's handler

    def configure(mode, transfer=None, is_cpu=True, **keys):
        """Gives whether it gets a connector of kvpack's."""
        if transfer:
            transfer = KVTransferConfig(**copy.deepcopy(transfer))
            transfer.kv_connector_extra_config |= keys
        with (
            mock.patch.dict(os.environ, KVPACK_VLLM=mode),
            unregistered(),
            mock.patch.object(startup, "current_platform", mock.Mock(is_cpu=lambda: is_cpu)),
        ):
            register()
            register()
            EngineArgs(model, skip_tokenizer_init=True, kv_transfer_config=transfer).create_engine_config()
            return (
                bool(transfer) and KVConnectorFactory.get_connector_class(transfer).mro().count(Metrics) == 1
            )

    return configure


def lines(log, level):
    return [each.getMessage() for each in log.records if each.name == "vllm.kvpack" and each.levelno == level]


def test_the_wheel_declares_the_plugin():
    assert register in [entry.load() for entry in entry_points(group="vllm.general_plugins")]


def test_importing_needs_neither_vllm_nor_torch():
    code = "import sys; sys.modules.update(vllm=None, torch=None); import kvpack.vllm"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_decides_and_converts_needs_no_vllm():
    code = "import sys; sys.modules.update(vllm=None); import kvpack.vllm.nixl.receiver"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("mode", "is_cpu"), [("on", True), ("strict", False), ("untested", True)])
@pytest.mark.parametrize("transfer", [NIXL, BY_PATH], ids=["by-name", "by-path"])
def test_each_server_says_once_that_kvpack_is_loaded(configure, log, mode, is_cpu, transfer):
    for _ in range(2):
        assert configure(mode, transfer, is_cpu)
    (line,) = lines(log, logging.INFO)
    assert line.startswith(f"kvpack {kvpack.__version__} is loaded: mode {mode}, vLLM 0.")
    assert lines(log, logging.WARNING) == []


@pytest.mark.parametrize("mode", ["off", "0"])
def test_it_can_be_turned_off(configure, mode):
    assert not configure(mode, NIXL, kvpack_anything=1)


@pytest.mark.parametrize("mode", ["of", "hook"])
def test_an_unknown_mode_is_an_error(configure, mode):
    with pytest.raises(ValueError, match=f"KVPACK_VLLM is '{mode}'"):
        configure(mode)


@pytest.mark.parametrize("key", ["kvpack_peer_layuot", "kvpack_peer_layout", "kvpack_require_known_dtype"])
@pytest.mark.parametrize("transfer", [NIXL, STORAGE, BOTH], ids=["nixl", "store", "both"])
def test_an_unknown_key_stops_the_server(configure, transfer, key):
    with pytest.raises(ValueError, match=f"kvpack has no setting '{key}'"):
        configure("on", transfer, is_cpu=False, **{key: True})


@pytest.mark.parametrize("layout", ["plain", "native"])
@pytest.mark.parametrize("transfer", [STORAGE, BOTH], ids=["alone", "inherited"])
def test_strict_starts_with_a_store_whose_layout_is_stated(configure, log, transfer, layout):
    configure("strict", transfer, kvpack_store_layout=layout)
    assert lines(log, logging.WARNING) == []


def test_a_store_layout_must_be_one_of_two(configure):
    with pytest.raises(ValueError, match=r"kvpack_store_layout is 'vec', and must be .*'plain', 'native'"):
        configure("on", STORAGE, kvpack_store_layout="vec")


@pytest.mark.parametrize("transfer", [STORAGE, BOTH], ids=["alone", "beside-nixl"])
def test_only_a_gpu_starts_on_a_store_whose_layout_is_not_stated(configure, transfer):
    configure("on", transfer, is_cpu=False)
    with pytest.raises(ValueError, match=r"ExampleConnector may hold .* set kvpack_store_layout"):
        configure("on", transfer)


@pytest.mark.parametrize("transfer", [None, STORAGE], ids=["none", "store"])
def test_strict_needs_kvpacks_connector(configure, transfer):
    with pytest.raises(ValueError, match="not in charge"):
        configure("strict", transfer, is_cpu=False)


def test_a_cpu_whose_cache_cannot_be_converted_does_not_start(node):
    with pytest.raises(ValueError, match="the scheduler's block size is not the kernel's"):
        node(block_size=128, kernel_block_size=64)


@pytest.fixture(params=["0.30.0+cpu", "0.35.1rc1.dev900", "0.99.0", "_a_method", "an_attribute", "a_module"])
def unsupported(request, monkeypatch):
    """Gives the cause."""
    if request.param[0] == "0":
        monkeypatch.setattr("vllm.__version__", request.param)
        return rf"kvpack supports vLLM 0\.31 to \S+, not {request.param[:6]}"
    worker = f"{compat.NIXL}.pull_worker:NixlPullConnectorWorker"
    monkeypatch.setitem(
        compat.NAMES, "vllm.absent:Class" if request.param == "a_module" else worker, request.param
    )
    return f"kvpack needs .*{request.param}, which this vLLM lacks"


def test_on_an_unsupported_release_a_cpu_with_a_connector_starts_only_to_try(configure, unsupported):
    for mode, is_cpu in [("on", True), ("strict", True), ("strict", False)]:
        with pytest.raises(ValueError, match=f"{unsupported}.*KVPACK_VLLM=untested"):
            configure(mode, NIXL, is_cpu)
    assert configure("untested", NIXL)


def test_on_an_unsupported_release_any_other_server_runs_as_stock(configure, unsupported, log):
    configure("on")
    for _ in range(2):
        assert not configure("on", NIXL, is_cpu=False)
    (warning,) = lines(log, logging.WARNING)
    assert re.match(f"{unsupported}.*runs as stock", warning)


def test_on_an_unsupported_release_a_gpus_model_is_left_alone(node, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    monkeypatch.delattr("vllm.lora.worker_manager.WorkerLoRAManager._load_adapter")
    assert "load_weights" not in vars(node(**GPU).model)


@pytest.mark.skipif(RELEASE < (0, 36), reason="this vLLM always has a handshake at startup")
def test_a_server_starts_whose_handshake_waits_for_a_restore(node, monkeypatch):
    def deferring(*args, **kwargs):
        config = ModelConfig(*args, **kwargs)
        config.checkpoint_prepare_on_startup = True
        return config

    monkeypatch.setattr("nodes.configs", SimpleNamespace(**vars(vllm.config) | {"ModelConfig": deferring}))
    assert node(**GPU).worker.get_handshake_metadata() is None


def test_without_the_factorys_method_only_a_server_without_a_connector_starts(configure, monkeypatch):
    monkeypatch.setattr(startup, "_FACTORY", "vllm.absent:Factory")
    monkeypatch.setitem(compat.NAMES, "vllm.absent:Factory", "get_connector_class")
    configure("on")
    with pytest.raises(ValueError, match="which this vLLM lacks"):
        configure("on", NIXL)


def test_the_info_gauge_needs_no_request(node):
    decoder = node(kvpack="strict")
    assert decoder.scheduler.has_requests()
    decoder.step()
    assert not decoder.scheduler.has_requests()
    layout = kvpack.vllm_layout("bf16", block_size=64, key_dim=64)
    assert (
        metrics(decoder)[
            f"kvpack_info {kvpack.__version__} {kvpack.selected_backend().name} {layout} strict vllm"
        ]
        == 1
    )


def test_a_refused_peer_fails_no_request_that_needs_nothing_of_it(node):
    other, decoder = node(**GPU, dtype="float16"), node()
    decoder.scheduler.connector.connector_scheduler.get_num_new_matched_tokens = lambda *_: (0, False)
    assert hand_off(other, decoder, "plain")
    assert metrics(decoder)["kvpack_refused_requests_total dtype"] == 0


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
    decoder, others = node(), [node(**GPU, dtype="float16") for _ in range(2)]
    tuned = node(**GPU, weights=with_one_number_changed())
    for _ in range(3):
        assert hand_off(tuned, decoder, "plain") is None
    assert metrics(decoder)["nixl_num_failed_transfers_total"] == 3
    for source in others * 3:
        assert hand_off(source, decoder, "plain") is None

    counts = metrics(decoder)
    assert [counts[f"kvpack_refused_requests_total {reason}"] for reason in ("model", "dtype")] == [3, 6]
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


def test_the_parts_of_the_connector_override_only_vllms_own_methods_and_each_its_own():
    methods = [name for part in (NixlScheduler, NixlWorker) for name in vars(part) if name[0] != "_"]
    assert len(methods) == len(set(methods))
    later = ["supports_transfer_polling"] if RELEASE < (0, 35) else []
    assert [name for name in methods if name not in dir(KVConnectorBase_V1) + dir(SupportsHMA)] == later


def test_vllm_has_every_name_that_kvpack_needs():
    assert compat.missing_names() == []
