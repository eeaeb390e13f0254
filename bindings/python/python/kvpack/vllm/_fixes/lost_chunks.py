"""Saves every block that a step wrote to the host buffer.

The bug: vLLM saves only the blocks that a step allocated. When a prefill chunk ends inside a block, the
rest of that block never reaches the buffer, and the decoder reads stale KV.
Releases: 0.31 to 0.36.
This file can go when `test_vllm_alone_loses_the_rest_of_a_block` fails on the oldest supported release.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from .._adapter import names
from .._handoff.sides import Group


class LostChunks:
    def __init__(self, scheduler: object, groups: list[Group], vllm_config: Any, manager: Any) -> None:
        self._scheduler, self._groups, self._tables = names.Saves.of(scheduler), groups, manager.get_block_ids
        names.Transfer.of(), names.StepSaves.of(pkgutil.resolve_name(names.StepSaves.at)())
        parallel = vllm_config.parallel_config
        # A block stands for at most so many times its size in tokens.
        self._ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size

    def build(self, stock: Callable[[Any], names.StepSaves], step: Any) -> names.StepSaves:
        """Only adds to what vLLM saves, which does no harm on a release without the bug."""
        unfinished = self._scheduler._reqs_need_save
        prefills, metadata = dict(unfinished), stock(step)
        for name in prefills.keys() & step.num_scheduled_tokens.keys():
            request, written = prefills[name], [list(table) for table in self._tables(name)]
            for group in self._groups:
                del written[group.position][: request.num_computed_tokens // (group.block_size * self._ranks)]
            blocks = self._scheduler.get_exchange_clipped_blocks(written, False)
            if saved := metadata.reqs_to_save.get(name):
                blocks = [sorted({*a, *b}) for a, b in zip(saved.local_block_ids, blocks, strict=True)]
            metadata.add_new_req_to_save(name, blocks, request.kv_transfer_params)
        for name in step.finished_req_ids:  # vLLM keeps those whose last chunk allocated nothing
            unfinished.pop(name, None)
        return metadata
