"""Keeps the block that a sliding window's first step on the decoder still needs.

The bug: a decoder loads all of a prompt and then computes its last token again. Both schedulers free blocks
as if that token were done, so at some lengths its window starts in a block that is gone.
Releases: 0.31 to 0.36.
This file can go when `test_vllm_alone_loses_the_start_of_a_window` fails on the oldest supported release.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .._adapter.names import Backoff
from .._handoff.sides import Group

# A prefill server does not know the decoder's block size, which is a multiple of this.
_SMALLEST_BLOCK = 16


def _loses_a_block(groups: Sequence[Group], num_tokens: int, divisor: int = 0) -> bool:
    """With this server's blocks or, given a divisor, with any that are a multiple of it."""
    for group in groups:
        freed = num_tokens - (group.window or 0) + 1
        if group.window and freed > 0 and freed % math.gcd(group.block_size, divisor) == 0:
            return True
        if group.chunk and num_tokens % group.chunk == 0:
            return True
    return False


@contextlib.contextmanager
def leaving_a_token(scheduler: Backoff | None, groups: Sequence[Group], request: Any) -> Iterator[None]:
    """On a prefill server, around a request's arrival, leaves its last token to the decoder."""
    with contextlib.ExitStack() as stack:
        if scheduler and _loses_a_block(groups, request.num_tokens, _SMALLEST_BLOCK):
            stack.callback(setattr, scheduler, "_prefill_backoff", stock := scheduler._prefill_backoff)
            scheduler._prefill_backoff = lambda: max(1, stock())
        yield


def tokens_to_load(groups: Sequence[Group], request: Any, cached: int, count: int) -> int:
    """On a decoder, of the `count` that vLLM would load after the `cached` ones."""
    num_tokens = request.num_tokens
    if cached + count == num_tokens and _loses_a_block(groups, num_tokens, _SMALLEST_BLOCK):
        if request.kv_transfer_params.get("remote_num_tokens") == num_tokens - 1:
            return count - 1
        if _loses_a_block(groups, num_tokens):  # the peer has no kvpack, so the prompt is computed here
            return 0
    return count
