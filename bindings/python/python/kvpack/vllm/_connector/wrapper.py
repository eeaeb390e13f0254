"""One subclass of each connector. Each of its parts overrides other public methods."""

import functools

from .scheduler import Scheduler
from .store import Store
from .worker import Worker


@functools.cache
def wrap(stock: type, mode: str, is_store: bool = False) -> type:
    parts = (Store,) if is_store else (Scheduler, Worker)
    # MultiConnector looks its children up by class name.
    return type(stock.__name__, (*parts, stock), {"kvpack_mode": mode, "kvpack_stock": stock})
