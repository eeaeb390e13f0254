"""The wrapper's part in the scheduler, which alone knows which tokens a transfer is for."""

from collections.abc import Sequence
from typing import Any

from .._adapter import cache, names
from .._fixes import window_edge
from .._fixes.lost_chunks import LostChunks
from .._handoff.pairing import Load
from .._handoff.sides import Group
from .part import Part
from .protections import LOST_CHUNKS, WINDOW_EDGE


class Scheduler(Part):
    _local_groups: Sequence[Group] = ()  # those that forget tokens
    _backoff: names.Backoff | None = None
    _chunks: LostChunks | None = None

    def bind_kv_cache_manager(self, manager: Any) -> None:
        super().bind_kv_cache_manager(manager)
        self._loads, self._has_stepped = dict[str, Load](), False
        with self._off.setting_up(LOST_CHUNKS, WINDOW_EDGE):
            groups = cache.read_groups(self._cache_config)
            self._local_groups = [g for g in groups if (g.window or g.chunk) and not self._settings.pushes]
            with self._off.setting_up(LOST_CHUNKS):
                self._chunks = LostChunks(self.connector_scheduler, groups, self._config, manager)
        with self._off.setting_up(WINDOW_EDGE):
            self._backoff = names.Backoff.of(self.connector_scheduler) if self._local_groups else None
        self._off.announce(self._settings.mode)

    def on_new_request(self, request: Any) -> None:
        with window_edge.leaving_a_token(self._backoff, self._local_groups, request):
            super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        self._cached_tokens = num_computed_tokens  # vLLM allocates for a request before it asks about another
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        count = count and window_edge.tokens_to_load(self._local_groups, request, num_computed_tokens, count)
        return count, is_async and count != 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if num_external_tokens:
            engine, tables = request.kv_transfer_params.get("remote_engine_id"), blocks.get_block_ids()
            end = self._cached_tokens + num_external_tokens
            self._loads[request.request_id] = Load(engine, end, request.num_tokens, list(map(len, tables)))

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        stock, step = super().build_connector_meta, scheduler_output
        metadata: Any = self._chunks.build(stock, step) if self._chunks else stock(step)
        metadata.kvpack_loads, self._loads, self._has_stepped = self._loads, {}, True
        return metadata

    def has_pending_push_work(self) -> bool:
        # Statistics travel only with a step. An empty one shows the info gauge before any request.
        return not self._has_stepped or bool(super().has_pending_push_work())
