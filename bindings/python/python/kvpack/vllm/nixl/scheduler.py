"""The part of the extended NIXL connector that runs in the scheduler, which knows a request's tokens."""

import functools
from typing import Any
from weakref import WeakSet

from .. import compat, fixes
from ..metrics import Metrics
from ..tickets import prompt, requests, wire
from ..tickets.ledger import Ledger
from ..tickets.orders import News
from ..tickets.reader import HAS_MEDIA, Reader


class NixlScheduler(Metrics):
    """Its methods are in the order of a request's life."""

    def bind_kv_cache_manager(self, manager: Any) -> None:
        super().bind_kv_cache_manager(manager)
        nixl, self._pushes = self.connector_scheduler, compat.is_a(type(self), "NixlPushConnector")
        self._manager, self._groups = manager, compat.read_groups(self._kv_cache_config)
        self._ledger = Ledger(nixl._kv_lease_duration, self._pushes)
        self._reader = Reader(nixl, manager, self._groups, self.kvpack_report, self._pushes)
        self._requests: WeakSet[Any] = WeakSet()
        wire.serve(nixl, self._ledger)

    def on_new_request(self, request: Any) -> None:
        self._requests.add(request)
        # A push cannot say that it left a token, and a prompt's logprobs need every one.
        is_whole = self._pushes or getattr(request.sampling_params, "prompt_logprobs", None) is not None
        groups = [] if is_whole else self._groups
        with fixes.keeping_the_windows_start(self.connector_scheduler, groups, request):
            super().on_new_request(request)
        if request.kv_transfer_params:
            self._ledger.expect(request)
            self._reader.claim(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if not self._reader.is_ready(request):
            return None, False
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        count = self._reader.tokens_to_load(request, num_computed_tokens, count)
        is_whole = num_computed_tokens + count == request.num_tokens
        if is_whole and fixes.loses_the_windows_start(self._groups, request.num_tokens):
            count = 0
        if not (count or self._reader.may_compute(request)):
            return None, False
        return count, is_async and count != 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not (num_external_tokens or request.num_computed_tokens):  # vLLM may have declined the load
            self._reader.may_compute(request)
        count = self._reader.allocated(request, num_external_tokens)
        note = functools.partial(super().update_state_after_alloc, request, blocks, count)
        fixes.note_a_read_back(self.connector_scheduler, request, note)
        note()

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        nixl, build = self.connector_scheduler, super().build_connector_meta
        metadata = fixes.save_every_chunk(nixl, self._groups, self._manager, build, scheduler_output)
        self._ledger.publish({})  # if the last step had no output
        orders = metadata.kvpack_orders = self._reader.next_orders()
        orders.read, orders.sent = self._ledger.next_step()
        return metadata

    def update_connector_output(self, output: Any) -> None:
        """vLLM shows the workers' output here before it acts on it, and before a ticket goes out."""
        super().update_connector_output(output)
        news = output.kv_connector_worker_meta or News({}, set(), [])
        for save in news.saves:
            save.wait()
        if self._ledger.publish(news.digests):
            self._manager.evict_blocks(set(range(self._kv_cache_config.num_blocks)))  # of the old weights
            for request in self._requests:  # whose later blocks would build on those
                requests.isolate(request)
        if sent := output.finished_sending:
            output.finished_sending = sent - self._ledger.keep(sent)
        if received := news.received.union(output.finished_recving or ()):
            output.finished_recving = received - self._reader.hold_back(received, output.failed_recving)

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        return self._finish(super().request_finished, request, block_ids)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        return self._finish(super().request_finished_all_groups, request, block_ids)

    def _finish(self, stock: Any, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._reader.close(request, is_finished=True)
        keeps_blocks, ticket = stock(request, block_ids)
        # A host buffer gets only the prompts that were prefilled for a peer, and no token that was generated.
        is_prompt = request.num_computed_tokens <= request.num_prompt_tokens
        is_saved = is_prompt and ticket and ticket["do_remote_prefill"]
        if keeps_blocks and ticket and (is_saved or not self.connector_scheduler.use_host_buffer):
            held = prompt.contents(self._vllm_config, request, request.num_computed_tokens)
            self._ledger.issue(request.request_id, held, ticket)
            ticket |= {HAS_MEDIA: True} if held.media else {}
        else:
            self._ledger.forget(request.request_id)
        return keeps_blocks, ticket

    def reset_cache(self) -> Any:
        self._ledger.void()
        return super().reset_cache()
