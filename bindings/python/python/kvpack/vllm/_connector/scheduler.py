"""The wrapper's part in the scheduler, which alone knows a request's tokens and when its blocks are freed."""

import functools
from collections.abc import Sequence
from typing import Any

from vllm.platforms import current_platform

from .._adapter import cache, names, prompt, side_channel
from .._fixes import unread_turns, window_edge
from .._fixes.lost_chunks import LostChunks
from .._fixes.stale_tickets import HAS_MEDIA, Tickets
from .._handoff.echo import Echo
from .._handoff.ledger import Ledger
from .._handoff.pairing import Load
from .._handoff.sides import Group
from .part import Part
from .protections import CONFIRMING, LOST_CHUNKS, READ_BACK, TICKETS, WINDOW_EDGE

_HOLD_BACK = ("update_connector_output", "get_transfer_results", "build_connector_worker_meta")


class Scheduler(Part):
    _local_groups: Sequence[Group] = ()  # those that forget tokens
    _backoff: names.Backoff | None = None
    _buffering: names.Buffering | None = None
    _chunks: LostChunks | None = None
    _tickets: Tickets | None = None
    _ledger: Ledger | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._loads, self._cached_tokens, self._has_stepped = dict[str, Load](), dict[str, int](), False
        super().__init__(vllm_config, role, kv_cache_config)

    def bind_kv_cache_manager(self, manager: Any) -> None:
        super().bind_kv_cache_manager(manager)
        groups = []
        with self._off.setting_up(LOST_CHUNKS, WINDOW_EDGE):
            groups = cache.read_groups(self._cache_config)
            self._local_groups = [group for group in groups if group.window or group.chunk]
            with self._off.setting_up(LOST_CHUNKS):
                self._chunks = LostChunks(self.connector_scheduler, groups, self._config, manager)
        with self._off.setting_up(WINDOW_EDGE):
            self._require("on_new_request")
            if self._local_groups and not self._settings.pushes:  # a push cannot say that it left a token
                self._backoff = names.Backoff.of(self.connector_scheduler)
        if not self._settings.pushes:
            with self._off.setting_up(READ_BACK):
                self._buffering = names.Buffering.of(self.connector_scheduler)
            with self._off.setting_up(TICKETS):
                self._require("on_new_request", *_HOLD_BACK)
                self._tickets = Tickets(
                    self._config, manager, self._report, groups, current_platform.is_cpu()
                )
            with self._off.setting_up(CONFIRMING):
                self._require("request_finished_all_groups", *_HOLD_BACK)
                ledger = Ledger(grace_seconds=self._settings.lease_seconds)
                side_channel.serve(names.Listener.of(self.connector_scheduler), ledger)
                self._ledger = ledger
        self._off.announce(self._settings.mode)

    def on_new_request(self, request: Any) -> None:
        with window_edge.leaving_a_token(self._backoff, self._local_groups, request):
            super().on_new_request(request)
        if self._tickets:
            self._tickets.claim(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._tickets and not self._tickets.is_ready(request):
            return None, False
        cached = self._cached_tokens[request.request_id] = num_computed_tokens
        count, is_async = super().get_num_new_matched_tokens(request, cached)
        count = count and window_edge.tokens_to_load(self._local_groups, request, cached, count)
        if self._tickets and count is not None:
            count = self._tickets.tokens_to_load(request, cached, count)
        return count, is_async and count != 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        count = (
            self._tickets.allocated(request, num_external_tokens) if self._tickets else num_external_tokens
        )
        note = functools.partial(super().update_state_after_alloc, request, blocks, count)
        if self._buffering:
            unread_turns.note_the_read(self._buffering, request, note)
        note()
        if count:
            engine, tables = request.kv_transfer_params.get("remote_engine_id"), blocks.get_block_ids()
            end = self._cached_tokens[request.request_id] + count
            self._loads[request.request_id] = Load(engine, end, request.num_tokens, list(map(len, tables)))

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        stock, step = super().build_connector_meta, scheduler_output
        metadata: Any = self._chunks.build(stock, step) if self._chunks else stock(step)
        metadata.kvpack_loads, self._loads, self._has_stepped = self._loads, {}, True
        echo = self._tickets.next_echo() if self._tickets else Echo()
        echo.sent = self._ledger.let_go() if self._ledger else set()
        metadata.kvpack_echo = echo if echo != Echo() else None
        return metadata

    def update_connector_output(self, output: Any) -> None:
        """vLLM shows the workers' output here before it acts on it."""
        super().update_connector_output(output)
        if self._ledger and (sent := output.finished_sending):
            output.finished_sending = sent - self._ledger.keep(sent)
        if self._tickets and (received := output.finished_recving):
            output.finished_recving = received - self._tickets.hold_back(received, output.failed_recving)
        if isinstance(echo := getattr(output, "kv_connector_worker_meta", None), Echo):
            if self._tickets:
                self._tickets.let_through(echo.received)
            output.finished_sending = echo.sent.union(output.finished_sending or ())
            output.finished_recving = echo.received.union(output.finished_recving or ())

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        return self._finish(super().request_finished, request, block_ids)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        return self._finish(super().request_finished_all_groups, request, block_ids)

    def _finish(self, stock: Any, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._cached_tokens.pop(request.request_id, None)
        if self._tickets:
            self._tickets.finished(request)
        keeps_blocks, ticket = stock(request, block_ids)
        if self._ledger and keeps_blocks and ticket:
            held = prompt.contents(self._config, request, request.num_computed_tokens, ticket)
            self._ledger.issue(request.request_id, held)
            ticket |= {HAS_MEDIA: True} if held.media else {}
        return keeps_blocks, ticket

    def reset_cache(self) -> Any:
        if self._ledger:
            self._ledger.void()
        return super().reset_cache()

    def has_pending_push_work(self) -> bool:
        # Statistics travel only with a step. An empty one shows the info gauge before any request.
        return not self._has_stepped or bool(super().has_pending_push_work())
