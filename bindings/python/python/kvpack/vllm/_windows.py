"""Keeps the block that a sliding window's first step on the decoder still needs.

vLLM loads all of a prompt and then computes its last token again. Both schedulers free blocks as if that
token were done, so at some lengths its window starts in a block that is gone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from . import _internals

# A prefill server does not know the decoder's block size, which is a multiple of this.
_SMALLEST_BLOCK = 16


def install(scheduler: Any) -> None:
    if scheduler._TRANSFER_MODE == "pull":
        scheduler.on_new_request = partial(_prefill, scheduler, scheduler.on_new_request)
        scheduler.get_num_new_matched_tokens = partial(_load, scheduler, scheduler.get_num_new_matched_tokens)


def _loses_a_block(scheduler: Any, num_tokens: int, divisor: int = 0) -> bool:
    """With this server's blocks or, given a divisor, with any that are a multiple of it."""
    for cache_group in scheduler.kv_cache_config.kv_cache_groups:
        spec, specs = cache_group.kv_cache_spec, _internals.specs
        if isinstance(spec, specs.SlidingWindowSpec):
            freed = num_tokens - spec.sliding_window + 1
            if freed > 0 and freed % math.gcd(spec.block_size, divisor) == 0:
                return True
        if isinstance(spec, specs.ChunkedLocalAttentionSpec) and num_tokens % spec.attention_chunk_size == 0:
            return True
    return False


def _prefill(scheduler: Any, stock: Callable[[Any], None], request: Any) -> None:
    """Leaves the last token to the decoder, as vLLM does for Mamba."""
    if not _loses_a_block(scheduler, request.num_tokens, _SMALLEST_BLOCK):
        return stock(request)
    with mock.patch.object(scheduler, "_prefill_backoff", partial(max, 1, scheduler._prefill_backoff())):
        return stock(request)


def _load(scheduler: Any, stock: Callable[[Any, int], Any], request: Any, cached: int) -> Any:
    count, is_async = stock(request, cached)
    num_tokens = request.num_tokens
    if count and cached + count == num_tokens and _loses_a_block(scheduler, num_tokens, _SMALLEST_BLOCK):
        if request.kv_transfer_params.get("remote_num_tokens") == num_tokens - 1:
            return count - 1, count > 1
        if _loses_a_block(scheduler, num_tokens):  # the peer has no kvpack, so the prompt is computed here
            return 0, False
    return count, is_async
