"""What a worker tells the operator: a line in the log for each peer, and events for the metrics."""

from collections.abc import Callable
from typing import Any

import kvpack

from ._handshake import Peer, Refusal
from ._internals import logger
from ._layers import Layer


class Report:
    def __init__(self, worker: Any, counts: bool) -> None:
        self._worker, self._counts = worker, counts
        self._logged: set[tuple[str, str]] = set()

    def info(self, mode: str, layers: list[Layer]) -> None:
        layout = ",".join(sorted({layer.layout for layer in layers})) or "plain"
        self._count_once("info", 1, kvpack.__version__, kvpack.selected_backend().name, layout, mode)

    def admission(self, peer: Peer, route: str, doubts: dict[str, str]) -> None:
        if not self._is_first(peer, "admitted"):  # vLLM may shake hands again
            return
        if doubts:
            logger.warning(
                "kvpack takes blocks from %s: %s, on trust: %s",
                peer.address,
                route,
                " ".join(doubts.values()),
            )
        else:
            logger.info("kvpack takes blocks from %s: %s", peer.address, route)
        for reason in doubts:
            self._count_once("trusted_peers", 1, reason)

    def conversion(self, num_bytes: int, seconds: float) -> None:
        self._count_once("converted_requests", 1)
        self._count("converted_bytes", num_bytes)
        self._count("conversion_seconds", seconds)

    def refused_transfer(self, refusal: Refusal) -> None:
        self._worker.xfer_stats.record_failed_transfer()
        self._refuse(refusal, is_request=True)

    def failure(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """vLLM counts a failed handshake, and logs a traceback for it and for each request that waited."""
        error = kwargs.get("error")
        if isinstance(error, Refusal):
            # A request that has all its blocks cached only tells the peer so, and does not fail.
            self._refuse(error, self._counts and kwargs.get("req_id") in self._worker._recving_metadata)
        else:
            stock(*args, **kwargs)

    def _refuse(self, refusal: Refusal, is_request: bool) -> None:
        if is_request:
            self._count_once("refused_requests", 1, refusal.reason)
        if self._is_first(refusal.peer, refusal.reason):
            logger.error("%s", refusal)

    def _is_first(self, peer: Peer, event: str) -> bool:
        is_first = (peer.engine_id, event) not in self._logged
        self._logged.add((peer.engine_id, event))
        return is_first

    def _count_once(self, metric: str, value: float, *labels: str) -> None:
        """For what every rank sees."""
        if self._counts and self._worker.tp_rank == 0:
            self._count(metric, value, *labels)

    def _count(self, metric: str, value: float, *labels: str) -> None:
        if self._counts:
            self._worker.xfer_stats.kvpack_events.append((metric, value, *labels))
