"""Lets a prefill server with a host buffer read a chat's earlier turns back.

The bug: such a server's scheduler waits for the read, but notes only that the request must be saved to the
buffer, so the read never starts and the request hangs.
Releases: 0.31 to 0.36.
This file can go when `test_vllm_alone_never_reads_a_turn_back` fails on the oldest supported release.
"""

from collections.abc import Callable
from typing import Any

from .._adapter.names import Buffering


def note_the_read(scheduler: Buffering, request: Any, note: Callable[[], None]) -> None:
    """`note` is vLLM's own method, which notes the read if it believes that there is no buffer."""
    ticket = request.kv_transfer_params or {}
    if scheduler.use_host_buffer and ticket.get("do_remote_decode") and ticket.get("remote_block_ids"):
        scheduler.use_host_buffer = False
        try:
            note()
        finally:
            scheduler.use_host_buffer = True
