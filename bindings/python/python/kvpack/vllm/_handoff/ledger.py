"""A prefill server's record of the tickets whose blocks it still holds, which decoders ask about.

While a record has readers its blocks are kept, for at least the grace after each answer. Blocks that have
been freed never come back under their ticket, so a record that stands after a read vouches for all of it.
"""

import os
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple


class Contents(NamedTuple):
    """What a ticket's blocks hold."""

    tokens: int
    text: bytes  # a digest of those tokens, their LoRA adapter, and which blocks of which engine they are in
    media: dict[int, bytes | None]  # a digest of each image or the like by its place; None for a placeholder


class Promise(NamedTuple):
    contents: Contents
    serial: bytes  # since a request's id may be used again
    seconds: float  # for which a reader can count on the blocks


@dataclass
class _Record:
    promise: Promise | None  # None once the contents are void
    readers: int = 0


class Ledger:
    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds, self._lock = grace_seconds, threading.Lock()
        self._records: dict[str, _Record] = {}  # by request
        self._kept_until: dict[str, float] = {}

    def issue(self, request: str, contents: Contents) -> None:
        self._records[request] = _Record(Promise(contents, os.urandom(8), self._grace_seconds))

    def answer(self, request: str, more_readers: int) -> Promise | None:
        """On the side channel's thread. A decoder adds a reader before a read, and takes it away after."""
        with self._lock:
            if record := self._records.get(request):
                record.readers = max(0, record.readers + more_readers)
            if request in self._kept_until:
                self._kept_until[request] = time.monotonic() + self._grace_seconds
            return record.promise if record else None

    def keep(self, requests: set[str]) -> set[str]:
        """Of those whose blocks the engine is about to free, the ones that a decoder is still reading."""
        with self._lock:
            kept = {name for name in requests if name in self._records and self._records[name].readers}
            for name in requests - kept:
                self._records.pop(name, None)
            self._kept_until |= dict.fromkeys(kept, time.monotonic() + self._grace_seconds)
        return kept

    def let_go(self) -> set[str]:
        """The kept ones whose readers have finished, or have been silent for too long."""
        now = time.monotonic()
        with self._lock:
            read = {
                name for name in self._kept_until if name in self._records and self._records[name].readers
            }
            due = {name for name, until in self._kept_until.items() if name not in read or now >= until}
            for name in due:
                del self._kept_until[name]
                self._records.pop(name, None)
        return due

    def void(self) -> None:
        """For when the cache's contents are dropped, as by a sleep."""
        with self._lock:
            for record in self._records.values():
                record.promise = None
