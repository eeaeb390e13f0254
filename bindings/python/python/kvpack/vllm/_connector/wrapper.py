"""One subclass of a NIXL connector. Each of its parts overrides other public methods."""

import functools

from .metrics import Metrics
from .scheduler import Scheduler
from .worker import Worker


@functools.cache
def wrap(stock: type, mode: str) -> type:
    # MultiConnector looks its children up by class name.
    return type(stock.__name__, (Scheduler, Worker, Metrics, stock), {"kvpack_mode": mode})
