"""Has the scheduler save every block that a step wrote to the host buffer.

vLLM saves only those that the step allocated, and so loses the rest of a block in which a chunk ended.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

_Groups = tuple[list[int], ...]


def install(scheduler: Any) -> None:
    if scheduler.use_host_buffer:
        scheduler._build_save_meta = partial(_OpenBlocks(scheduler).save, scheduler._build_save_meta)


class _OpenBlocks:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Speculative decoding allocates blocks ahead of the tokens.
        self._count = 1 + -(-scheduler.vllm_config.num_lookahead_tokens // scheduler.block_size)
        # For each unfinished prefill, the last blocks of each group: those that a later step may write.
        self._open: dict[str, _Groups] = {}

    def save(self, stock: Callable[[Any, Any], None], metadata: Any, scheduler_output: Any) -> None:
        """Shows vLLM those blocks as if this step had allocated them."""
        scheduler_output = copy.copy(scheduler_output)
        cached = scheduler_output.scheduled_cached_reqs = copy.copy(scheduler_output.scheduled_cached_reqs)
        written = dict(zip(cached.req_ids, cached.new_block_ids, strict=True))
        for request in written.keys() & self._open.keys() - cached.resumed_req_ids:
            earlier = self._open[request]
            new = written[request] or [[] for _ in earlier]
            written[request] = tuple(a + b for a, b in zip(earlier, new, strict=True))
        cached.new_block_ids = list(written.values())
        stock(metadata, scheduler_output)

        written |= {started.req_id: started.block_ids for started in scheduler_output.scheduled_new_reqs}
        self._open = {
            request: tuple(blocks[-self._count :] for blocks in groups)
            for request in self._scheduler._reqs_need_save
            if (groups := written.get(request) or self._open.get(request))
        }
