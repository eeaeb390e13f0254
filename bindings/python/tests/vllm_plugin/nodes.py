"""vLLM's real scheduler and NIXL connectors without a model, talking over 127.0.0.1 inside one process."""

import contextlib
import copy
import json
import os
import socket
import time
import uuid
from types import SimpleNamespace
from unittest import mock

import sleepy_nixl
import stand_in_host_buffer
import torch
from caches import BLOCKS, HEADS, Caches, Full
from vllm import ModelRegistry, SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends import registry
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from weights import Weights, checkpoint

from kvpack.vllm import register

LOOPBACK = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # which NIXL needs, and vLLM reads only once
kv_cache_utils.init_none_hash(sha256)
sleepy_nixl.install()
# Or a second process would import vLLM to inspect it.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def write_model(directory, heads=HEADS):
    """A configuration with no weights, which is all that a connector reads."""
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 3}
    model |= {"hidden_size": 64 * heads, "num_attention_heads": heads, "max_position_embeddings": 1024}
    (directory / "config.json").write_text(json.dumps(model))
    return str(directory)


@contextlib.contextmanager
def unregistered():
    """Undoes the plugin's installation at its end, since all nodes share a process."""
    factory = ("get_connector_class", "get_connector_class_by_name")
    with (
        mock.patch.multiple(KVConnectorFactory, **{name: vars(KVConnectorFactory)[name] for name in factory}),
        mock.patch.object(EngineArgs, "create_engine_config", EngineArgs.create_engine_config),
        mock.patch.dict(registry._ATTN_OVERRIDES),
        mock.patch.object(base_loader, "initialize_model", Weights),
    ):
        yield


def reserve_port():
    """Held until vLLM listens on it. Else UCX may be given the port first, and vLLM then waits for ever."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def copy_blocks(sources, destinations, blocks, places, direction):
    """In place of vLLM's copy, which would put its indices on a real device."""
    with torch._C.DisableTorchFunctionSubclass():
        for name, source in sources.items():
            destinations[name][places] = source[blocks]


class Node:
    """One server's scheduler, and each rank's connector and caches. `worker` and `caches` are the first's."""

    scheduler = None
    forward = None  # a model that works layer by layer with the connector, as `forward(node, scheduled)`

    def __init__(
        self,
        model,
        started,
        *,
        kvpack="on",
        backend="CPU_ATTN",
        dtype="bfloat16",
        block_size=64,
        kernel_block_size=None,
        dims=(64, 64, 64),
        groups=None,
        prefix_caching=True,
        shared_layer=False,
        connector="NixlConnector",
        host_buffer=False,
        chunk=None,
        layout=None,
        kv_cache_dtype="auto",
        scales=(1.0,),
        weights=None,
        hf_overrides=None,
        max_model_len=None,
        lookahead=0,
        ranks=1,
        order="LBHNC",
        device=None,
        role="kv_both",
        module=None,
        policy="fail",
        **extra,
    ):
        model_config = configs.ModelConfig(
            model,
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            hf_overrides=hf_overrides or {},
            max_model_len=max_model_len,
        )
        config = configs.VllmConfig(
            model_config=model_config,
            cache_config=configs.CacheConfig(block_size=block_size),
            kv_transfer_config=configs.KVTransferConfig(
                kv_connector=connector,
                kv_connector_module_path=module,
                kv_role=role,
                kv_load_failure_policy=policy,
                kv_buffer_device="cpu",
                kv_connector_extra_config=extra,
            ),
        )
        config.cache_config.enable_prefix_caching = prefix_caching
        config.cache_config.cache_dtype = kv_cache_dtype.replace("fnuz", "fp8")
        config.scheduler_config.max_num_scheduled_tokens = chunk
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks = order, BLOCKS
        config.parallel_config.tensor_parallel_size = ranks
        layers = backend, kernel_block_size, dims, groups or [Full()], layout, kv_cache_dtype, scales
        self._ranks, self.workers = [Caches(config, *layers, rank) for rank in range(ranks)], []
        self.layers, self._aggregator = self._ranks[0], KVOutputAggregator(ranks)
        self.caches, self.block_size = self.layers.tensors, block_size
        self.loaded_blocks, self.stats, self.tickets = [], [], {}
        if shared_layer:
            self.caches["layers.9.attn"] = self.caches["layers.0.attn"]

        device = device or ("cpu" if backend.startswith("CPU") else "cuda")
        platform = mock.Mock(device_name=device, is_cpu=lambda: device == "cpu")
        reservation = reserve_port()
        port = str(reservation.getsockname()[1])
        environment = LOOPBACK | {"KVPACK_VLLM": kvpack, "VLLM_NIXL_SIDE_CHANNEL_PORT": port}
        with (
            mock.patch.dict(os.environ, environment),
            unregistered(),
            mock.patch("os.sched_setaffinity"),
            mock.patch.multiple(
                base_worker,
                get_tensor_model_parallel_rank=lambda: len(self.workers),
                get_tensor_model_parallel_world_size=lambda: ranks,
            ),
            mock.patch("kvpack.vllm.describe.current_platform", platform),
            mock.patch("kvpack.vllm.startup.current_platform", platform),
            configs.set_current_vllm_config(config),
            stand_in_host_buffer.installed() if host_buffer else contextlib.nullcontext(),
        ):
            register()
            self.model = base_loader.initialize_model(vllm_config=config, model_config=model_config)
            self.model.load_weights((checkpoint() if weights is None else weights).items())
            started.append(self)  # even if it fails now: NIXL frees twice what is left to the collector
            for rank in self._ranks:
                config.parallel_config.rank = len(self.workers)
                config.compilation_config.static_forward_context |= rank.modules
                worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, rank.for_worker)
                self.workers.append(worker)
                worker.register_kv_caches(rank.tensors)
                worker.set_host_xfer_buffer_ops(copy_blocks)
            self.worker, config.parallel_config.rank = self.workers[0], 0
            self.scheduler = Scheduler(
                config,
                self.layers.for_scheduler,
                StructuredOutputManager(config),
                self.layers.block_size,
                hash_block_size=block_size,
            )
        self.scheduler.num_lookahead_tokens = lookahead
        payloads = {(0, rank): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        payloads = {rank: payload for rank, payload in payloads.items() if payload}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(payloads)
        reservation.close()

    def submit(self, num_tokens, transfer, first_token=0, max_tokens=1, name=None, sampling=(), **options):
        """By default prompts differ only in length, so that a longer one hits a shorter one's blocks."""
        extra = {"kv_transfer_params": transfer}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **dict(sampling))
        hasher = kv_cache_utils.get_request_block_hasher(self.block_size, sha256)
        tokens = list(range(first_token, first_token + num_tokens))
        request = Request(
            f"{name or 'cmpl'}-{uuid.uuid4().hex[: 8 if name else 32]}",
            tokens,
            sampling,
            None,
            block_hasher=hasher,
            **options,
        )
        self.scheduler.add_request(request)
        return request

    def step(self, model=lambda request, tables: None):
        """One engine step, with `model` called for each request that runs. Gives the requests' outputs."""
        scheduled = self.scheduler.schedule()
        self.scheduled_tokens = scheduled.num_scheduled_tokens
        for request in self.scheduled_tokens:
            model(request, self.scheduler.kv_cache_manager.get_block_ids(request))
        loads = getattr(scheduled.kv_connector_metadata, "reqs_to_recv", {}).values()
        self.loaded_blocks += [sum(map(len, load.local_block_ids)) for load in loads]
        output = self._aggregator.aggregate([self._work(worker, scheduled) for worker in self.workers])
        with mock.patch.object(self.scheduler, "make_stats", self._keep_stats):
            outputs = self.scheduler.update_from_output(scheduled, output)
        return outputs[0].outputs if outputs else []

    def _work(self, worker, scheduled):
        running = list(scheduled.num_scheduled_tokens)
        worker.bind_connector_metadata(copy.deepcopy(scheduled.kv_connector_metadata))
        layers = self.scheduler.vllm_config.compilation_config.static_forward_context
        worker.start_load_kv(SimpleNamespace(no_compile_layers=layers, attn_metadata=dict.fromkeys(layers)))
        if self.forward:
            self.forward(self, scheduled)
        worker.wait_for_save()
        results = worker.get_transfer_results(scheduled.finished_req_ids)
        transfers = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
        )
        worker.clear_connector_metadata()
        indices = {request: index for index, request in enumerate(running)}
        return ModelRunnerOutput(
            req_ids=running,
            sampled_token_ids=[
                [] if self.scheduler.requests[request].is_prefill_chunk else [0] for request in running
            ],
            kv_connector_output=transfers,
            **{"req_id_to_index": indices} if "req_id_to_index" in ModelRunnerOutput.__annotations__ else {},
        )

    def _keep_stats(self, _, connector_stats, *args, **kwargs):
        self.stats += filter(None, [connector_stats])

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def prefill(self, num_tokens, write, **fields):
        """Has `write(cache, blocks, tokens so far)` fill each layer at each step, and gives the ticket."""

        def model(_, tables):
            for rank in self._ranks:
                rank.write(tables, write, request.num_computed_tokens)

        request = self.submit(num_tokens, {"do_remote_decode": True, **fields})
        while not (outputs := self.step(model)):
            assert not request.is_finished()
        return outputs[0].kv_transfer_params

    def _read(self, tables):
        layers = zip(*(rank.read(tables) for rank in self._ranks), strict=True)
        return [torch.cat(by_rank, dim=1) for by_rank in layers]

    def decode(self, num_tokens, ticket, source):
        """Each layer's blocks as attention would find them, or None if the request fails."""
        request, seen = self.submit(num_tokens, ticket), []
        deadline = time.monotonic() + 60
        while not request.is_finished():
            assert time.monotonic() < deadline, "the transfer never ended"
            source.step()
            self.step(lambda _, tables: seen.extend(self._read(tables)))
            time.sleep(0.001)
        return None if request.status == RequestStatus.FINISHED_ERROR else seen
