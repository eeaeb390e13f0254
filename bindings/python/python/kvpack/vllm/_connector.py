"""Makes the names of vLLM's NIXL connectors give thin subclasses, so that no configuration has to change.

vLLM also goes by those names for its own checks and defaults, which a connector with a new name would lose.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from . import _chunks, _internals, _windows
from ._groups import Extent
from ._handshake import announce
from ._worker import attach, tolerating_change

CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")


def install(mode: str) -> None:
    # Loaders, so that a server without NIXL never imports it.
    with tolerating_change(mode):
        loaders = _internals.factory._registry
        for name in loaders.keys() & CONNECTORS:
            if getattr(loaders[name], "func", None) is not _load:
                loaders[name] = partial(_load, loaders[name], mode)


def _load(load_stock: Callable[[], type], mode: str) -> type:
    return _subclass(load_stock(), mode)


@cache
def _subclass(stock: type, mode: str) -> type:
    connector = _with_worker(stock, mode)
    if mode != "untested":
        connector = _with_scheduler(connector)
    # MultiConnector looks its children up by class name.
    connector.__name__ = stock.__name__
    return connector


def _with_worker(base: Any, mode: str) -> type:
    class Connector(base):  # type: ignore[misc]
        _announcement: dict[str, Any] | None = None

        def register_kv_caches(self, kv_caches: Any) -> None:
            super().register_kv_caches(kv_caches)
            with tolerating_change(mode):
                self._announcement = attach(self.connector_worker, mode)

        def get_handshake_metadata(self) -> Any:
            # Each time, since vLLM encodes it afresh after a sleep or a weight update.
            payload = super().get_handshake_metadata()
            if payload and self._announcement:
                with tolerating_change(mode):
                    announce(payload, self._announcement)
            return payload

    return Connector


def _with_scheduler(base: Any) -> type:
    """The scheduler alone knows which tokens a transfer is for, and it passes the workers' statistics on."""
    from ._metrics import Prometheus, Stats  # which imports NIXL

    class Connector(base):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
            super().__init__(vllm_config, role, kv_cache_config)
            self._extents: dict[str, Extent] = {}
            self._has_stepped = False
            if self.connector_scheduler:
                _chunks.install(self.connector_scheduler)
                _windows.install(self.connector_scheduler)
            else:
                self.connector_worker.xfer_stats = Stats()

        def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
            request.kvpack_cached_tokens = num_computed_tokens
            return super().get_num_new_matched_tokens(request, num_computed_tokens)

        def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
            super().update_state_after_alloc(request, blocks, num_external_tokens)
            if num_external_tokens:
                end = request.kvpack_cached_tokens + num_external_tokens
                table_lengths = [len(table) for table in blocks.get_block_ids()]
                self._extents[request.request_id] = Extent(end, request.num_tokens, table_lengths)

        def build_connector_meta(self, scheduler_output: Any) -> Any:
            metadata = super().build_connector_meta(scheduler_output)
            metadata.kvpack_extents, self._extents = self._extents, {}
            self._has_stepped = True
            return metadata

        def has_pending_push_work(self) -> bool:
            # Statistics travel only with a step. An empty one shows the info gauge before any request.
            return not self._has_stepped or bool(super().has_pending_push_work())

        @classmethod
        def build_kv_connector_stats(cls, data: Any = None) -> Any:
            return Stats(data or {})

        @classmethod
        def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Any:
            return Prometheus(*args, **kwargs)

    return Connector
