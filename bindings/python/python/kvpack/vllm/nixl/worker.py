"""The part of the extended NIXL connector that runs in a worker."""

from dataclasses import replace
from typing import Any

from vllm.platforms import current_platform

from .. import compat, fixes, handshake, model
from ..describe import describe
from ..formats import Refusal
from ..measure import measure_layers
from ..metrics import Metrics
from ..settings import BadSetting
from ..tickets.orders import Load, News, Orders
from . import host_buffer, transports
from .receiver import RESCALED, Receiver
from .saver import Saver


class NixlWorker(Metrics):
    """Its methods are in the order in which vLLM calls them."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        fixes.speed_up_tcp(
            vllm_config.kv_transfer_config.kv_connector_extra_config, current_platform.is_cpu()
        )
        super().__init__(vllm_config, *args, **kwargs)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        nixl, config = self.connector_worker, self._vllm_config
        own = describe(config, self._kv_cache_config, kv_caches, compat.is_a(type(self), "NixlPushConnector"))
        self._shared = host_buffer.install(nixl, own) if nixl.use_host_buffer else None
        super().register_kv_caches(kv_caches)
        counts, buffers = compat.blocks_per_id(nixl, own.groups), nixl.host_xfer_buffers
        own = replace(own, block_size=nixl.block_size, blocks_per_id=counts, host_buffers=buffers)
        if own.is_cpu and (why := own.why_unsupported()):
            raise BadSetting(f"kvpack cannot hand this cache off, since {why}. KVPACK_VLLM=off turns it off.")
        offer = self._shared.describe(own, nixl.engine_id) if self._shared else None
        self._saver = Saver(nixl, own) if buffers else None
        sent = host_buffer.fill_with_kvpack(nixl, own, self._saver)
        self._announcement = replace(own, layers=sent, shared_buffer=offer)
        self.kvpack_report.start(self._announcement.packed_layouts)

        self._model = model.of(config)
        self._receiver = Receiver(own, self._model, self.kvpack_report)
        self._orders, self._updates_seen = Orders(), self._model.updates
        self._model.news[model.BASE] = self._receiver.weights
        transports.check_peers(nixl, self._receiver)
        self._transport = (transports.Push if own.pushes else transports.Pull)(nixl, self._receiver)
        compat.replace_method(nixl, "_get_new_notifs", self._end_leases)

    @property
    def supports_transfer_polling(self) -> bool:
        """From 0.35, a runner that polls may put a step's news in an earlier output, and so its `Save`."""
        return not self.connector_worker.use_host_buffer and super().supports_transfer_polling

    def get_handshake_metadata(self) -> Any:
        """vLLM asks at startup, and again after a sleep or a weight update, when it has encoded it afresh."""
        if payload := super().get_handshake_metadata():
            handshake.announce(payload, self._announcement)
        return payload

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        metadata, receiver = self._get_connector_metadata(), self._receiver
        self._orders = metadata.kvpack_orders
        if self._updates_seen != self._model.updates:
            self._note_new_weights()
        for blocks in self._orders.to_wipe:
            receiver.wipe(blocks)
        for request in self._orders.abandoned & receiver.loads.keys():
            receiver.loads[request].refusal = Refusal("push", "none came within two leases", "see its log")
            self.connector_worker._failed_recv_reqs.put(request)
        for request, transfer in metadata.reqs_to_recv.items():
            if any(blocks := [list(ids) for ids in transfer.local_block_ids]):
                load = self._orders.loads.get(request, Load())
                receiver.loads[request] = replace(load, remote=transfer.remote, blocks=blocks)
        if self._saver and metadata.reqs_to_recv:
            self._saver.wait()
        super().start_load_kv(*args, **kwargs)

    def _note_new_weights(self) -> None:
        own, self._updates_seen = self._receiver.own, self._model.updates
        scaled = {name: own.caches[name] for name, each in own.layers.items() if each.scales}
        is_rescaled = measure_layers(self._vllm_config, own.settings, scaled).items() - own.layers.items()
        weights = RESCALED if is_rescaled else self._model.digest()
        self._receiver.weights = self._model.news[model.BASE] = weights

    def save_kv_layer(self, layer_name: str, *_: Any, **__: Any) -> None:
        if self._saver:
            self._saver.layer_is_written(self._get_connector_metadata(), layer_name)

    def wait_for_save(self) -> None:
        """It is the scheduler that waits."""
        if self._saver:
            self._saver.step_is_written(self._get_connector_metadata())

    def _end_leases(self, stock: Any) -> set[str]:
        """Of blocks that a decoder is done with, as NIXL's own notice would."""
        nixl = self.connector_worker
        ended = {name for name in self._orders.read if nixl._reqs_to_send.pop(name, None) is not None}
        nixl._reqs_to_process -= ended
        return ended.union(stock())

    def get_transfer_results(self, *args: Any, **kwargs: Any) -> Any:
        arrived, results = self._transport.step(), super().get_transfer_results(*args, **kwargs)
        for request in arrived | results.finished_recving:
            has_arrived = request not in results.failed_recving
            with fixes.compiling_unwatched():  # a GPU compiles its kernel for each kind of CPU that it meets
                if self._receiver.finish(request, has_arrived) != has_arrived:
                    results.failed_recving.add(request)
                    self.connector_worker.xfer_stats.record_failed_transfer()
        results.finished_sending |= self._orders.sent
        results.finished_recving |= arrived | self._orders.failed
        results.failed_recving |= self._orders.failed
        return results

    def build_connector_worker_meta(self) -> Any:
        saves = self._saver.saves_of(self._get_connector_metadata()) if self._saver else []
        news = News(self._model.news, self._orders.received, saves)
        self._model.news, self._orders = {}, Orders()
        return news if any(news) else super().build_connector_worker_meta()
