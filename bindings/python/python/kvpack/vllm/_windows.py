"""Keeps the block that a sliding window's first step on the decoder still needs.

vLLM loads all of a prompt and then computes its last token again. Both schedulers free blocks as if that
token were done, so at some lengths its window starts in a block that is gone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from ._policies import Policy, policies

# A prefill server does not know the decoder's block size, which is a multiple of this.
_SMALLEST_BLOCK = 16


def install(scheduler: Any) -> None:
    local = [policy for policy in policies(scheduler.kv_cache_config) if policy.window or policy.chunk]
    if local and scheduler._TRANSFER_MODE == "pull":
        scheduler.on_new_request = partial(_prefill, scheduler, local, scheduler.on_new_request)
        scheduler.get_num_new_matched_tokens = partial(_load, local, scheduler.get_num_new_matched_tokens)


def _loses_a_block(local: list[Policy], num_tokens: int, divisor: int = 0) -> bool:
    """With this server's blocks or, given a divisor, with any that are a multiple of it."""
    for policy in local:
        freed = num_tokens - (policy.window or 0) + 1
        if policy.window and freed > 0 and freed % math.gcd(policy.block_size, divisor) == 0:
            return True
        if policy.chunk and num_tokens % policy.chunk == 0:
            return True
    return False


def _prefill(scheduler: Any, local: list[Policy], stock: Callable[[Any], None], request: Any) -> None:
    """Leaves the last token to the decoder, as vLLM does for Mamba."""
    if not _loses_a_block(local, request.num_tokens, _SMALLEST_BLOCK):
        return stock(request)
    with mock.patch.object(scheduler, "_prefill_backoff", partial(max, 1, scheduler._prefill_backoff())):
        return stock(request)


def _load(local: list[Policy], stock: Callable[[Any, int], Any], request: Any, cached: int) -> Any:
    count, is_async = stock(request, cached)
    num_tokens = request.num_tokens
    if count and cached + count == num_tokens and _loses_a_block(local, num_tokens, _SMALLEST_BLOCK):
        if request.kv_transfer_params.get("remote_num_tokens") == num_tokens - 1:
            return count - 1, count > 1
        if _loses_a_block(local, num_tokens):  # the peer has no kvpack, so the prompt is computed here
            return 0, False
    return count, is_async
