"""What a worker tells the operator: a line in the log for each peer, and events for the metrics."""

import functools
import logging
from collections import OrderedDict, deque
from typing import Any

import kvpack

from .recent import remember
from .sides import Refusal, Side

# Under vLLM's logger, so that it has the server's handlers and level.
logger = logging.getLogger("vllm.kvpack")

TICKET_FAULTS = {
    "expired": "it has already freed the blocks, after another read or at the end of the lease",
    "freed_in_read": "it freed the blocks before the read had ended",
    "length": "the ticket is for another number of tokens than the prompt has",
    "other_prompt": "the blocks hold another prompt, or one with another LoRA adapter or other images",
    "second_use": "the ticket has been used before, and a peer without kvpack frees its blocks then",
    "unreachable": "it does not answer on its side channel",
}
_OUTCOMES = {
    "computed": "Its prompt is computed here",
    "copied": "Its blocks are copied from the sample that read them",
    "failed": "Its load fails, since its images are not here",
}


@functools.cache
def log_layout_once(layout: str) -> None:
    backend = kvpack.selected_backend().name
    logger.info("kvpack %s packs KV caches: layout %s, backend %s", kvpack.__version__, layout, backend)


class Report:
    def __init__(self, is_first_rank: bool = True) -> None:
        self._is_first_rank, self._logged = is_first_rank, OrderedDict[int, None]()
        self.events: deque[tuple[Any, ...]] = deque()  # each a metric, a value and the metric's own labels

    def count(self, metric: str, *labels: str) -> None:
        if self._is_first_rank:  # every rank sees the same
            self.events.append((metric, 1, *labels))

    def admission(self, peer: Side, route: str, doubts: dict[str, str]) -> None:
        if self._is_first(peer.engine_id, "admitted"):  # vLLM may shake hands again
            route += f", on trust: {' '.join(doubts.values())}" if doubts else ""
            level = logging.WARNING if doubts else logging.INFO
            logger.log(level, "kvpack takes blocks from %s: %s", peer.address, route)
            for reason in doubts:
                self.count("trusted_peers", reason)

    def not_shared(self, peer: Side, why: str) -> None:
        if self._is_first(peer.engine_id, "not shared"):
            logger.warning("kvpack leaves the blocks from %s to NIXL, since %s", peer.address, why)

    def not_pushed(self, peer: Side) -> None:
        self.count("refused_requests", "unconverted")
        if self._is_first(peer.engine_id, "not pushed"):
            cause = "it holds another layout, and would not convert them"
            remedy = f"give it kvpack {kvpack.__version__} or later and the role kv_consumer"
            logger.error("kvpack pushes no blocks to %s: %s. To fix it, %s.", peer.address, cause, remedy)

    def not_notified(self, peer: Side, error: Exception) -> None:
        if self._is_first(peer.engine_id, "not notified"):
            line = "kvpack cannot tell %s that it has read blocks, which stay until their lease ends (%r)"
            logger.warning(line, peer.address, error)

    def conversion(self, peer: Side, way: str, num_bytes: int, seconds: float) -> None:
        self.count("converted_requests")
        self.events += [("converted_bytes", num_bytes), ("conversion_seconds", seconds)]
        self.count("peer_requests", peer.address, way)

    def store(self, direction: str, num_bytes: int, seconds: float) -> None:
        self.events += [("store_bytes", num_bytes, direction), ("store_seconds", seconds, direction)]

    def refusal(self, refusal: Refusal, is_request: bool) -> None:
        if is_request:
            self.count("refused_requests", refusal.reason)
        if self._is_first(refusal.peer.engine_id, refusal.reason):
            logger.error("%s", refusal)

    def unused_ticket(self, address: str, fault: str, outcome: str) -> None:
        self.count("unused_tickets", fault)
        if self._is_first(address, fault, outcome):
            line = "kvpack does not use a request's ticket from %s: %s. %s."
            logger.warning(line, address, TICKET_FAULTS[fault], _OUTCOMES[outcome])

    def _is_first(self, *event: str) -> bool:
        is_first = hash(event) not in self._logged
        remember(self._logged, hash(event), None, limit=4096)
        return is_first
