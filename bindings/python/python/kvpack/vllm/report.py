"""What a server tells the operator: a line in the log for each peer, and events for the metrics."""

import functools
import itertools
import logging
import time
from collections import deque
from typing import Any

import kvpack

from .formats import Refusal

# Under vLLM's logger, so that it has the server's handlers and level.
logger = logging.getLogger("vllm.kvpack")

REFUSALS = ["backend", "block_size", "compatibility", "dtype", "error", "layout", "length", "media", "memory"]
REFUSALS += ["model", "parallelism", "push", "state"]
TICKET_FAULTS = {
    "expired": "it has already freed the blocks, after another read or at the end of the lease",
    "freed_in_read": "it freed the blocks before the read had ended",
    "length": "the ticket is for another number of tokens than the prompt has",
    "other_prompt": "the blocks hold another prompt, or one with another LoRA adapter or other images",
    "unreachable": "it does not answer on its side channel",
}


@functools.cache
def say_once(line: str, level: int = logging.INFO) -> None:
    logger.log(level, "%s", line)


_attending: set[str] = set()  # whose attention decodes this process's layers


def say_whose_attention(kind: str, why_not: str | None, layout: str | None) -> None:
    _attending.add("vllm" if why_not else "kvpack")
    if why_not:
        level = logging.WARNING if "stands aside" in why_not else logging.INFO
        say_once(f"kvpack leaves layers with {kind} to vLLM's attention: {why_not}", level)
    else:
        say_once(f"kvpack's attention decodes layers with {kind}: layout {layout}")


class Report:
    """Several threads use it."""

    def __init__(self, mode: str = "on", is_first_rank: bool = True) -> None:
        self._mode, self._is_first_rank = mode, is_first_rank
        self._counter_of = functools.lru_cache(4096)(lambda event: itertools.count())
        self.events: deque[tuple[Any, ...]] = deque()  # each a metric, a value and the metric's own labels

    def start(self, layouts: list[str]) -> None:
        backend = kvpack.selected_backend().name
        labels = backend, ",".join(layouts) or "plain", self._mode, ",".join(sorted(_attending)) or "vllm"
        self._count("info", kvpack.__version__, *labels)
        for layout in layouts:
            say_once(f"kvpack {kvpack.__version__} packs KV caches: layout {layout}, backend {backend}")

    def conversion(self, conversion: Any, num_bytes: int, start: float) -> None:
        if self._is_first(conversion.peer.engine_id, "taken"):
            logger.info("kvpack takes blocks from %s: %s", conversion.peer.address, conversion)
        if not conversion.converts:
            return
        self._count("converted_requests")
        self.events += [("converted_bytes", num_bytes), ("conversion_seconds", time.perf_counter() - start)]
        self._count("peer_requests", conversion.peer.address, conversion.transport)

    def store(self, direction: str, num_bytes: int, seconds: float) -> None:
        self.events += [("store_bytes", num_bytes, direction), ("store_seconds", seconds, direction)]

    def refusal(self, host: str, port: int, engine: str, refusal: Refusal, is_request: bool = True) -> None:
        if is_request:
            self._count("refused_requests", refusal.reason)
        if self._is_first(engine, refusal.reason):
            logger.error("kvpack refuses KV blocks from %s: %s", _as_text(f"{host}:{port}"), refusal)

    def unused_ticket(self, address: str, fault: str, is_computed: bool) -> None:
        self._count("unused_tickets", fault)
        if self._is_first(address, fault, is_computed):
            line = "kvpack does not use a request's ticket from %s: %s. %s."
            outcome = (
                "Its prompt is computed here" if is_computed else "It fails, since its images are not here"
            )
            logger.warning(line, _as_text(address), TICKET_FAULTS[fault], outcome)

    def missing_media(self) -> None:
        self._count("refused_requests", "media")
        if self._is_first("media"):
            logger.error("kvpack fails a request that it would have to compute without its images")

    def _count(self, metric: str, *labels: str) -> None:
        if self._is_first_rank:  # every rank sees the same
            self.events.append((metric, 1, *labels))

    def _is_first(self, *event: object) -> bool:
        return next(self._counter_of(hash(event))) == 0


def _as_text(address: str) -> str:
    """A ticket comes from a client."""
    return ascii(address)[1:-1]
