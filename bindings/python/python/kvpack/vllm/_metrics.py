"""Carries the workers' events to `/metrics` inside the NIXL connector's own statistics."""

from typing import Any

from . import _internals

_EVENTS = "kvpack_events"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)
_DOUBTS = ("backend", "dtype", "layout", "state")
_REASONS = (*_DOUBTS, "block_size", "compatibility", "error", "length", "parallelism", "unconverted")

nixl_stats: Any = _internals.nixl_stats


class Stats(nixl_stats.NixlKVConnectorStats):  # type: ignore[misc]
    @property
    def kvpack_events(self) -> Any:
        """Each is a metric, a value and the metric's own labels."""
        return self.data.setdefault(_EVENTS, [])

    def is_empty(self) -> bool:
        return not self.data.get(_EVENTS) and bool(super().is_empty())

    def aggregate(self, other: Any) -> Any:
        self.data.setdefault(_EVENTS, [])
        return super().aggregate(other)


class Prometheus(nixl_stats.NixlPromMetrics):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._metrics: dict[str, tuple[Any, str]] = {}

        def add(name: str, kind: Any, method: str, text: str, *labels: str, **options: Any) -> None:
            # Dynamo passes on only the names that start as vLLM's do.
            metric = kind(f"vllm:kvpack_{name}", text, [*self._labelnames, *labels], **options)
            self._metrics[name] = metric, method

        counter, histogram = (self._counter_cls, "inc"), (self._histogram_cls, "observe")
        add("converted_requests", *counter, "Received requests whose blocks kvpack made ready.")
        add("converted_bytes", *counter, "Bytes of KV cache that kvpack wrote.")
        add("conversion_seconds", *histogram, "Time that a rank took to convert a request.", buckets=_SECONDS)
        add("refused_requests", *counter, "Requests that kvpack failed.", "reason")
        add("trusted_peers", *counter, "Peers admitted with something unconfirmed.", "reason")
        text, labels = "1 where kvpack's connector runs.", ("version", "backend", "layout", "mode")
        add("info", self._gauge_cls, "set", text, *labels, multiprocess_mode="mostrecent")

        # A counter must show its zero, or a rate misses its first event.
        zeros = [("converted_requests", 0), ("converted_bytes", 0)]
        zeros_by_reason = [("refused_requests", 0, reason) for reason in _REASONS]
        zeros_by_reason += [("trusted_peers", 0, reason) for reason in _DOUBTS]
        for engine in self.per_engine_labelvalues:
            self._record([*zeros, *zeros_by_reason], engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        super().observe(transfer_stats_data, engine_idx)
        self._record(transfer_stats_data.get(_EVENTS, []), engine_idx)

    def _record(self, events: list[Any], engine: int) -> None:
        for name, value, *labels in events:
            metric, method = self._metrics[name]
            getattr(metric.labels(*self.per_engine_labelvalues[engine], *labels), method)(value)
