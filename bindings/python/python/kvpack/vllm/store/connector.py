"""The wrapper for any connector but NIXL's on a CPU. The connector sees only a plain mirror of the cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.kv_cache_utils import get_group_id

from ..compat import is_a, read_groups
from ..describe import describe
from ..metrics import Metrics
from ..report import logger
from ..settings import BadSetting
from .mirror import Mirror, why_unsupported
from .planner import MirrorPlanner


class Store(Metrics):
    """Its attributes are mangled, since the connector may have any others."""

    supports_load_range = False  # from 0.36 it would otherwise share a load with another connector
    __mirror: Mirror | None = None  # None where attention reads plain rows itself
    __swaps: Sequence[tuple[dict[str, Any], object, object]] = ()

    # In the scheduler

    def bind_kv_cache_manager(self, manager: Any) -> None:
        groups, blocks = read_groups(self._kv_cache_config), manager.block_pool.blocks
        self.__planner = MirrorPlanner(groups, manager.get_block_ids, lambda id_: not blocks[id_].ref_cnt)
        super().bind_kv_cache_manager(manager)

    def bind_gpu_block_pool(self, pool: Any) -> None:
        super().bind_gpu_block_pool(_WatchedPool(pool, self.__planner))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        self.__planner.begin(request, num_computed_tokens, is_async)
        return count, is_async

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self.__planner.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        vars(metadata)["kvpack_step"] = self.__planner.next_step(scheduler_output.num_scheduled_tokens)
        return metadata

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        is_saving, ticket = super().request_finished(request, block_ids)
        self.__planner.finish(request.request_id, is_saving)
        return is_saving, ticket

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        is_saving, ticket = super().request_finished_all_groups(request, block_ids)
        self.__planner.finish(request.request_id, is_saving)
        return is_saving, ticket

    def has_pending_push_work(self) -> bool:
        """An idle engine takes one more step to release the mirror's pages."""
        return self.__planner.has_work() or super().has_pending_push_work()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        own = describe(self._vllm_config, self._kv_cache_config, kv_caches, pushes=False)
        self.kvpack_report.start(own.packed_layouts)
        if why := why_unsupported(own):
            self.__refuse(why)
        if not own.packed_layouts and all(each.order == "plain" for each in own.states.values()):
            super().register_kv_caches(kv_caches)
            return
        if type(self).get_handshake_metadata is not KVConnectorBase_V1.get_handshake_metadata:
            self.__refuse("its peers reach the cache themselves")
        if is_a(type(self), "OffloadingConnector"):
            self.__refuse("it reads blocks after vLLM has freed them")
        self.__mirror = Mirror(own, self._kv_cache_config.num_blocks, self.kvpack_report)
        memory, self.__states = self.__mirror.memory, list(own.states)
        self.__swaps = _swaps(self._vllm_config, memory.view_of)

        shown = {name: memory.view_of(each) for name, each in kv_caches.items()}
        addresses = [each.data_ptr() for each in shown.values()]
        with self.__showing_the_mirror():
            super().register_kv_caches(dict(shown))
        if addresses != [each.data_ptr() for each in shown.values()]:
            self.__refuse("it moves the cache to memory of its own, as for another process to read")
        if memory.resident_share() > 0.5:
            self.__refuse("it pins or copies the whole cache, as for a device to read")
        layouts = ",".join(own.packed_layouts)
        logger.info("kvpack shows %s plain rows in place of layout %s", type(self).__name__, layouts)

    def bind_connector_metadata(self, metadata: Any) -> None:
        if self.__mirror:
            self.__mirror.begin(metadata.kvpack_step)
        super().bind_connector_metadata(metadata)

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        with self.__showing_the_mirror():
            super().start_load_kv(*args, **kwargs)
        if self.__mirror:
            self.__mirror.load(self.__states)  # a recurrent layer does not wait for its own load

    def wait_for_layer_load(self, layer_name: str) -> None:
        with self.__showing_the_mirror():
            super().wait_for_layer_load(layer_name)
        if self.__mirror:
            self.__mirror.load([layer_name])

    def save_kv_layer(self, layer_name: str, kv_layer: Any, *args: Any, **kwargs: Any) -> None:
        if self.__mirror:
            self.__mirror.save([layer_name])
            kv_layer = self.__mirror.memory.view_of(kv_layer)
        with self.__showing_the_mirror():
            super().save_kv_layer(layer_name, kv_layer, *args, **kwargs)

    def wait_for_save(self) -> None:
        if self.__mirror:  # some layers tell the connector nothing
            self.__mirror.load()
            self.__mirror.save()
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
        remedy = 'use another connector or mode, or among like CPUs set kvpack_store_layout to "native"'
        raise BadSetting(f"{cause}. To fix it, {remedy}.")


class _WatchedPool:
    """A connector may save cached blocks that no request holds, which it must first take from the pool."""

    def __init__(self, pool: Any, planner: MirrorPlanner) -> None:
        self._pool, self._planner = pool, planner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def touch(self, blocks: Any) -> None:
        self._pool.touch(blocks)
        for block in blocks:
            if block.block_hash:
                self._planner.pin(get_group_id(block.block_hash), block.block_id)


def _swaps(config: Any, other_view: Callable[[Any], Any]) -> list[tuple[dict[str, Any], object, object]]:
    """Of each layer that has a cache: its attributes, its `kv_cache`, and the other view of that."""
    found: list[tuple[dict[str, Any], object, object]] = []
    for layer in config.compilation_config.static_forward_context.values():
        attributes: dict[str, Any] = vars(layer)
        if isinstance(own := attributes.get("kv_cache"), tuple):  # the parts of a recurrent state
            found.append((attributes, own, tuple(map(other_view, own))))
        elif own is not None and own.numel():
            found.append((attributes, own, other_view(own)))
    return found
