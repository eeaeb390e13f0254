"""The wrapper for any connector but NIXL's on a CPU. The connector sees only a plain mirror of the cache."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from .._adapter import cache
from .._adapter.pool import WatchedPool
from .._handoff.mirror import Mirror, obstacle
from .._handoff.report import logger
from .._handoff.settings import BadSetting, Settings
from .._handoff.transit import Transit
from .metrics import Metrics

# If a release lacked one of these, it would reach the connector by a way that is not wrapped.
_NEEDED = ("bind_kv_cache_manager", "bind_gpu_block_pool", "get_transfer_results", "has_pending_push_work")


class Store(Metrics):
    """Its attributes are mangled, since the connector may have any others."""

    supports_load_range = False  # from 0.36 it would otherwise share a load with another connector
    __mirror: Mirror | None = None  # None where attention reads plain rows itself
    __swaps: Sequence[tuple[dict[str, Any], object, object]] = ()
    __has_stepped = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if missing := [name for name in _NEEDED if not hasattr(KVConnectorBase_V1, name)]:
            raise BadSetting(f"kvpack_store_layout is 'plain', but this vLLM's connectors lack {missing}")
        self.__config, self.__cache_config = vllm_config, kv_cache_config
        self.__groups = cache.read_groups(kv_cache_config)
        super().__init__(vllm_config, role, kv_cache_config)

    # In the scheduler

    def bind_kv_cache_manager(self, manager: Any) -> None:
        blocks = manager.block_pool.blocks
        self.__transit = Transit(self.__groups, manager.get_block_ids, lambda id_: not blocks[id_].ref_cnt)
        super().bind_kv_cache_manager(manager)

    def bind_gpu_block_pool(self, pool: Any) -> None:
        super().bind_gpu_block_pool(WatchedPool(pool, self.__transit))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        self.__transit.begin(request, num_computed_tokens, is_async)
        return count, is_async

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self.__transit.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata, self.__has_stepped = super().build_connector_meta(scheduler_output), True
        vars(metadata)["kvpack_step"] = self.__transit.next_step(scheduler_output.num_scheduled_tokens)
        return metadata

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        is_saving, ticket = super().request_finished(request, block_ids)
        self.__transit.finish(request.request_id, is_saving)
        return is_saving, ticket

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        is_saving, ticket = super().request_finished_all_groups(request, block_ids)
        self.__transit.finish(request.request_id, is_saving)
        return is_saving, ticket

    def has_pending_push_work(self) -> bool:
        """An idle engine takes one more step to release the mirror's pages, and a first for the metrics."""
        return not self.__has_stepped or self.__transit.has_work() or super().has_pending_push_work()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        own = cache.read_server(self.__config, Settings(self.kvpack_mode, {}), kv_caches, self.__groups)
        layouts = self._count_kvpack_info(own.layers)
        if not own.layers:
            super().register_kv_caches(kv_caches)
            return
        if why := obstacle(own):
            self.__refuse(why)
        if type(self).get_handshake_metadata is not KVConnectorBase_V1.get_handshake_metadata:
            self.__refuse("its peers reach the cache themselves")
        if "OffloadingConnector" in (base.__name__ for base in type(self).mro()):
            self.__refuse("it reads blocks after vLLM has freed them")
        self.__mirror = Mirror(own, self.__cache_config.num_blocks, self._kvpack_report)
        memory = self.__mirror.memory
        self.__swaps = cache.swaps(self.__config, memory.view_of)

        shown = {name: memory.view_of(each) for name, each in kv_caches.items()}
        addresses = [each.data_ptr() for each in shown.values()]
        with self.__showing_the_mirror():
            super().register_kv_caches(dict(shown))
        if addresses != [each.data_ptr() for each in shown.values()]:
            self.__refuse("it moves the cache to memory of its own, as for another process to read")
        if memory.resident_share() > 0.5:
            self.__refuse("it pins or copies the whole cache, as for a device to read")
        logger.info("kvpack shows %s plain rows in place of layout %s", type(self).__name__, layouts)

    def bind_connector_metadata(self, metadata: Any) -> None:
        if self.__mirror:
            self.__mirror.begin(metadata.kvpack_step)
        super().bind_connector_metadata(metadata)

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        with self.__showing_the_mirror():
            super().start_load_kv(*args, **kwargs)
        if self.__mirror:
            self.__mirror.load_states()

    def wait_for_layer_load(self, layer_name: str) -> None:
        with self.__showing_the_mirror():
            super().wait_for_layer_load(layer_name)
        if self.__mirror:
            self.__mirror.load(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, *args: Any, **kwargs: Any) -> None:
        if self.__mirror:
            self.__mirror.save(layer_name)
            kv_layer = self.__mirror.memory.view_of(kv_layer)
        with self.__showing_the_mirror():
            super().save_kv_layer(layer_name, kv_layer, *args, **kwargs)

    def wait_for_save(self) -> None:
        if self.__mirror:
            self.__mirror.catch_up()
        with self.__showing_the_mirror():
            super().wait_for_save()
        if self.__mirror:
            self.__mirror.release()

    def get_transfer_results(self, *args: Any, **kwargs: Any) -> Any:
        with self.__showing_the_mirror():
            results = super().get_transfer_results(*args, **kwargs)
        if self.__mirror:
            self.__mirror.end_loads(results.finished_recving, results.failed_recving)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        errors: set[int] = super().get_block_ids_with_load_errors()
        if self.__mirror:
            self.__mirror.wipe(errors)
        return errors

    @contextlib.contextmanager
    def __showing_the_mirror(self) -> Iterator[None]:
        """To a connector that takes the caches from the model's layers."""
        for attributes, _, mirrored in self.__swaps:
            attributes["kv_cache"] = mirrored
        try:
            yield
        finally:
            for attributes, own, _ in self.__swaps:
                attributes["kv_cache"] = own

    def __refuse(self, why: str) -> NoReturn:
        cause = f"kvpack cannot show {type(self).__name__} plain rows: {why}"
        remedy = (
            'use another connector or mode, or for a fleet of like CPUs set kvpack_store_layout to "native"'
        )
        raise BadSetting(f"{cause}. To fix it, {remedy}.")
