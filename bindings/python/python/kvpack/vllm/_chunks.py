"""Has the scheduler save every block that a step wrote to the host buffer.

vLLM saves only those that the step allocated, and so loses the rest of a block in which a chunk ended.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from ._policies import policies

_Groups = tuple[list[int], ...]


def install(scheduler: Any) -> None:
    if scheduler.use_host_buffer:
        scheduler._build_save_meta = partial(_Tables(scheduler).save, scheduler._build_save_meta)


class _Tables:
    """The blocks of each unfinished prefill, in each group."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        parallel_config = scheduler.vllm_config.parallel_config
        ranks = parallel_config.decode_context_parallel_size * parallel_config.prefill_context_parallel_size
        # The most tokens that a block of each group may stand for.
        self._sizes = [ranks * policy.block_size for policy in policies(scheduler.kv_cache_config)]
        self._tables: dict[str, list[list[int]]] = {}

    def save(self, stock: Callable[[Any, Any], None], metadata: Any, scheduler_output: Any) -> None:
        """Shows vLLM the blocks from the step's first token on, as if the step had allocated them."""
        scheduler_output = copy.copy(scheduler_output)
        cached = scheduler_output.scheduled_cached_reqs = copy.copy(scheduler_output.scheduled_cached_reqs)
        resumed = vars(cached).get("resumed_req_ids", ())  # from vLLM 0.34 they are among the new
        steps = zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True)
        cached.new_block_ids = [
            self._written(request, new, computed, request in resumed) for request, new, computed in steps
        ]
        for started in scheduler_output.scheduled_new_reqs:
            self._written(started.req_id, started.block_ids, 0, is_fresh=True)
        stock(metadata, scheduler_output)
        self._tables = {
            request: table
            for request, table in self._tables.items()
            if request in self._scheduler._reqs_need_save
        }

    def _written(self, request: str, new: _Groups | None, computed: int, is_fresh: bool) -> _Groups | None:
        if request not in self._scheduler._reqs_need_save:
            return new
        if is_fresh or request not in self._tables:
            self._tables[request] = [[] for _ in self._sizes]
        written = []
        for index, (blocks, size) in enumerate(zip(self._tables[request], self._sizes, strict=True)):
            first = min(computed // size, len(blocks))
            blocks += new[index] if new else []
            written.append(blocks[first:])
        return tuple(written)
