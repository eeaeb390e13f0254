"""The part of each extended connector that carries its events to `/metrics`, beside its own statistics."""

from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from .report import REFUSALS, TICKET_FAULTS, Report
from .settings import read_mode

_EVENTS = "kvpack_events"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)


class Metrics(KVConnectorBase_V1):  # type: ignore[misc]
    """Its attributes are mangled or prefixed, since the connector may have any others."""

    __has_stepped = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        parallel = vllm_config.parallel_config
        self.kvpack_report = Report(read_mode(), parallel.rank % parallel.tensor_parallel_size == 0)
        super().__init__(vllm_config, role, kv_cache_config)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        self.__has_stepped = True
        return super().build_connector_meta(scheduler_output)

    def has_pending_push_work(self) -> bool:
        # Statistics travel only with a step. An empty one shows the info gauge before any request.
        return not self.__has_stepped or bool(super().has_pending_push_work())

    def get_kv_connector_stats(self) -> "_Stats | None":
        stock, queue = super().get_kv_connector_stats(), self.kvpack_report.events
        events = [queue.popleft() for _ in range(len(queue))]  # while the handshake's thread may add more
        return _Stats(stock, events) if stock or events else None

    @classmethod
    def build_kv_connector_stats(cls, data: Any = None) -> "_Stats":
        rest = dict(data or {})
        events = list(rest.pop(_EVENTS, ()))
        return _Stats(super().build_kv_connector_stats(rest) if rest else None, events)

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *args: Any) -> "_Prometheus":
        return _Prometheus(super().build_prom_metrics(vllm_config, *args), *args)


class _Stats:
    """`stock` is None if the connector has nothing of its own to report."""

    def __init__(self, stock: Any, events: list[Any]) -> None:
        self._stock, self._events = stock, events

    def to_dict(self) -> dict[str, Any]:
        return {**(self._stock.data if self._stock else {}), _EVENTS: self._events}

    data = property(to_dict)

    def is_empty(self) -> bool:
        return not self._events and (not self._stock or bool(self._stock.is_empty()))

    def aggregate(self, other: "_Stats") -> "_Stats":
        both = self._stock and other._stock
        self._stock = self._stock.aggregate(other._stock) if both else self._stock or other._stock
        self._events += other._events
        return self

    def reduce(self) -> Any:
        return self._stock.reduce() if self._stock else {}


class _Prometheus:
    def __init__(self, stock: Any, metric_types: Any, labelnames: Any, labels_by_engine: Any) -> None:
        self._stock, self._engines = stock, labels_by_engine
        # The children of a MultiConnector are given one dictionary, and a name can be registered only once.
        self._metrics: dict[str, tuple[Any, str]] = metric_types.setdefault(_Prometheus, {})
        if self._metrics:
            return

        def add(name: str, kind: type, text: str, *labels: str, **options: Any) -> None:
            # Dynamo passes on only the names that start as vLLM's do.
            metric = metric_types[kind](f"vllm:kvpack_{name}", text, [*labelnames, *labels], **options)
            self._metrics[name] = metric, {Counter: "inc", Gauge: "set", Histogram: "observe"}[kind]

        add("converted_requests", Counter, "Received requests whose blocks kvpack made ready.")
        add("converted_bytes", Counter, "Bytes of KV cache that kvpack wrote.")
        add("conversion_seconds", Histogram, "Time that a rank took to convert a request.", buckets=_SECONDS)
        add("peer_requests", Counter, "Converted requests, by how their blocks came.", "peer", "way")
        add("refused_requests", Counter, "Requests that kvpack failed.", "reason")
        add("store_bytes", Counter, "Bytes converted for a store's loads or saves.", "direction")
        add("store_seconds", Counter, "Time that those conversions took, over all ranks.", "direction")
        add("unused_tickets", Counter, "Requests that could not use their ticket.", "reason")
        labels = "version", "backend", "layout", "mode", "attention"
        add("info", Gauge, "1 where kvpack's connector runs.", *labels, multiprocess_mode="mostrecent")

        # A counter must show its zero, or a rate misses its first event.
        zeros: list[Any] = [("converted_requests", 0), ("converted_bytes", 0)]
        zeros += [("refused_requests", 0, reason) for reason in REFUSALS]
        zeros += [("unused_tickets", 0, reason) for reason in TICKET_FAULTS]
        zeros += [(name, 0, way) for name in ("store_bytes", "store_seconds") for way in ("load", "save")]
        for engine in labels_by_engine:
            self._record(zeros, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        if self._stock and (own := {key: it for key, it in transfer_stats_data.items() if key != _EVENTS}):
            self._stock.observe(own, engine_idx)
        self._record(transfer_stats_data.get(_EVENTS, []), engine_idx)

    def _record(self, events: list[Any], engine: int) -> None:
        for name, value, *labels in events:
            metric, method = self._metrics[name]
            getattr(metric.labels(*self._engines[engine], *labels), method)(value)
