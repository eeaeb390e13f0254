"""What a worker tells the operator: a line in the log for each peer, and events for the metrics."""

import functools
import logging
from collections import deque
from typing import Any

import kvpack

from .sides import Refusal, Side

# Under vLLM's logger, so that it has the server's handlers and level.
logger = logging.getLogger("vllm.kvpack")


@functools.cache
def log_layout_once(layout: str) -> None:
    backend = kvpack.selected_backend().name
    logger.info("kvpack %s packs KV caches: layout %s, backend %s", kvpack.__version__, layout, backend)


class Report:
    def __init__(self, is_first_rank: bool = True) -> None:
        self._is_first_rank, self._logged = is_first_rank, set[tuple[str, str]]()
        self.events: deque[tuple[Any, ...]] = deque()  # each a metric, a value and the metric's own labels

    def count(self, metric: str, *labels: str) -> None:
        if self._is_first_rank:  # every rank sees the same
            self.events.append((metric, 1, *labels))

    def admission(self, peer: Side, route: str, doubts: dict[str, str]) -> None:
        if self._is_first(peer, "admitted"):  # vLLM may shake hands again
            route += f", on trust: {' '.join(doubts.values())}" if doubts else ""
            level = logging.WARNING if doubts else logging.INFO
            logger.log(level, "kvpack takes blocks from %s: %s", peer.address, route)
            for reason in doubts:
                self.count("trusted_peers", reason)

    def conversion(self, num_bytes: int, seconds: float) -> None:
        self.count("converted_requests")
        self.events += [("converted_bytes", num_bytes), ("conversion_seconds", seconds)]

    def refusal(self, refusal: Refusal, is_request: bool) -> None:
        if is_request:
            self.count("refused_requests", refusal.reason)
        if self._is_first(refusal.peer, refusal.reason):
            logger.error("%s", refusal)

    def _is_first(self, peer: Side, event: str) -> bool:
        is_first = (peer.engine_id, event) not in self._logged
        self._logged.add((peer.engine_id, event))
        return is_first
