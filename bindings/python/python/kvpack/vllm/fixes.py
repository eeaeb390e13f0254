"""Small bugs of vLLM's. Each fix can go when the test that it names fails on the oldest supported release."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .compat import Group

# A prefill server does not know the decoder's block size, which is a multiple of this.
_SMALLEST_BLOCK = 16


@contextlib.contextmanager
def compiling_unwatched() -> Iterator[None]:
    """From 0.34 a CUDA worker takes a compilation at a connector's startup for one during inference.

    It then warns or fails: `test_vllm_alone_takes_startup_for_inference`.
    """
    with contextlib.ExitStack() as stack:
        if knobs := sys.modules.get("triton.knobs"):  # which an active monitor has imported
            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.jit_post_compile_hook = None
        yield


def speed_up_tcp(settings: dict[str, Any], is_cpu: bool) -> None:
    """UCX answers a read in segments of 8 KiB, though by default it takes 64 KiB. Larger ones would break the
    link to such a peer: `test_a_reader_with_ucxs_defaults_takes_the_segments`.
    """
    if not any(name.startswith("UCX_") and name.endswith("SEG_SIZE") for name in os.environ):
        os.environ["UCX_TCP_TX_SEG_SIZE"] = "64k"
    if is_cpu:  # NIXL's pool would inherit the one core on which its progress thread spins
        settings.setdefault("num_threads", 0)


def save_every_chunk(nixl: Any, groups: list[Group], manager: Any, build: Any, step: Any) -> Any:
    """vLLM saves to a host buffer only the blocks that a step allocated, and so loses the rest of a block in
    which a chunk ended: `test_vllm_alone_loses_the_rest_of_a_block`. Gives the metadata of `build`, mended.
    """
    prefills, metadata, parallel = dict(nixl._reqs_need_save), build(step), nixl.vllm_config.parallel_config
    # A block stands for at most so many times its size in tokens.
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    for name in prefills.keys() & step.num_scheduled_tokens.keys():
        request, written = prefills[name], [list(table) for table in manager.get_block_ids(name)]
        start, running = request.num_computed_tokens, step.scheduled_cached_reqs
        end = start + step.num_scheduled_tokens[name]
        if name not in running.req_ids or name in getattr(running, "resumed_req_ids", ()):
            start = 0  # with what the prefix cache had
        for group in groups:
            table = written[group.position]
            if group.is_by_token:  # a ticket's window ends with the prompt, not with a draft's blocks
                del table[-(-end // group.block_size) :]
            del table[: start // (group.block_size * ranks)]
        blocks = nixl.get_exchange_clipped_blocks(written, False)
        if saved := metadata.reqs_to_save.get(name):
            blocks = [sorted({*a, *b}) for a, b in zip(saved.local_block_ids, blocks, strict=True)]
        metadata.add_new_req_to_save(name, blocks, request.kv_transfer_params)
    for name in step.finished_req_ids:  # vLLM keeps those whose last chunk allocated nothing
        nixl._reqs_need_save.pop(name, None)
    return metadata


def note_a_read_back(nixl: Any, request: Any, note: Callable[[], None]) -> None:
    """With a host buffer, vLLM's `note` never starts the read of a chat's earlier turns, so the request
    hangs: `test_vllm_alone_never_reads_a_turn_back`.
    """
    ticket = request.kv_transfer_params or {}
    if nixl.use_host_buffer and ticket.get("do_remote_decode") and ticket.get("remote_block_ids"):
        with setting(nixl, "use_host_buffer", False):
            note()


def loses_the_windows_start(groups: Sequence[Group], num_tokens: int, divisor: int = 0) -> bool:
    """A decoder computes a prompt's last token again, but both servers free blocks as if that were done:
    `test_vllm_alone_loses_the_start_of_a_window`. Given a divisor, blocks may be any multiple of it.
    """
    for group in groups:
        freed = num_tokens - (group.window or 0) + 1
        if group.window and freed > 0 and freed % math.gcd(group.block_size, divisor) == 0:
            return True
        if group.chunk and num_tokens % group.chunk == 0:
            return True
    return False


def keeping_the_windows_start(nixl: Any, groups: Sequence[Group], request: Any) -> Any:
    """On a prefill server, a context for a request's arrival that leaves its last token to the decoder."""
    if not loses_the_windows_start(groups, request.num_tokens, _SMALLEST_BLOCK):
        return contextlib.nullcontext()
    backoff = max(1, nixl._prefill_backoff())
    return setting(nixl, "_prefill_backoff", lambda: backoff)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
