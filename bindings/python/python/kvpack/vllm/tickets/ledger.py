"""A prefill server's record of the tickets whose blocks it still holds, which decoders ask about.

While a record has readers its blocks are kept, for at least the grace after each answer. Blocks that have
been freed never come back under their ticket, so a record that stands after a read vouches for all of it.
"""

import os
import re
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# The samples of one request reach a decoder one by one, and the first may be done before the last has come.
LINGER_SECONDS = 2.0
# The fields of a ticket that a decoder takes from the ledger, whatever its router passed on.
_FIELDS = ("remote_block_ids", "remote_engine_id", "remote_request_id", "tp_size", "dcp_size", "pp_size")


class Contents(NamedTuple):
    """What a ticket's blocks hold."""

    tokens: int
    text: bytes  # a digest of those tokens, and of their LoRA adapter's name
    media: dict[int, bytes | None]  # a digest of each image or the like by its place; None for a placeholder


class Promise(NamedTuple):
    contents: Contents
    fields: dict[str, Any]
    serial: bytes  # since a request's id may be used again
    seconds: float  # for which a reader can count on the blocks
    weights: str = ""  # the digests of what computed them
    adapter: str = ""


class Question(NamedTuple):
    name: str  # the prefill's id or, before that is known, its `push_name`
    reader: bytes
    verb: Literal["hold", "drop", "done"]  # the blocks may be freed once any reader is done
    is_sample: bool


def push_name(request: Any) -> str:
    """What a router that pushes gives both servers. Each adds its own random suffix to a request's id."""
    without_suffix = re.sub("-[0-9a-f]{8}$", "", request.request_id)
    return str(request.kv_transfer_params.get("transfer_id") or without_suffix)


@dataclass
class _Record:
    name: str
    adapter: str | None
    state: Literal["coming", "standing", "void"] = "coming"
    promise: Promise | None = None
    readers: set[bytes] = field(default_factory=set)
    linger_seconds: float = 0.0
    wanted_until: float = 0.0


class Ledger:
    """Its methods are in the order of a request's life. Only `answer` runs on the side channel's thread."""

    def __init__(self, grace_seconds: float, pushes: bool) -> None:
        self._grace_seconds, self._pushes, self._lock = grace_seconds, pushes, threading.RLock()
        self._records: dict[str, _Record] = {}  # by request
        self._newest: dict[str, str] = {}  # the request of each push's name, since a client may reuse one
        self._digests: dict[str, str] = {}
        # Requests whose ticket is not yet published; that a reader is done with; whose lease is over.
        self._issued, self._read, self._kept = set[str](), set[str](), set[str]()

    def expect(self, request: Any) -> None:
        record = _Record(push_name(request), request.lora_request and request.lora_request.lora_name)
        with self._lock:
            self._records[request.request_id] = record
            self._newest |= {record.name: request.request_id} if self._pushes else {}

    def issue(self, request: str, contents: Contents, ticket: dict[str, Any]) -> None:
        fields = {key: ticket[key] for key in _FIELDS if key in ticket}
        self._records[request].promise = Promise(contents, fields, os.urandom(8), self._grace_seconds)
        self._issued.add(request)

    def forget(self, request: str) -> None:
        with self._lock:
            self._kept.discard(request)
            if (record := self._records.pop(request, None)) and self._newest.get(record.name) == request:
                del self._newest[record.name]

    def publish(self, digests: dict[str, str]) -> bool:
        """After each step, with its workers' news. Gives whether weights have been replaced."""
        is_replaced = any(self._digests.get(name, digest) != digest for name, digest in digests.items())
        self._digests |= digests
        if is_replaced:  # nothing says which of the running requests had which weights
            self.void()
        while self._issued:
            record = self._records[self._issued.pop()]
            if record.promise and record.state == "coming":
                adapter = self._digests.get(record.adapter, "") if record.adapter else ""
                record.promise = record.promise._replace(weights=self._digests.get("", ""), adapter=adapter)
                record.state = "standing"
        return is_replaced

    def answer(self, question: Question) -> tuple[Promise | None, bool]:
        """And whether the prefill is still running."""
        name, reader, verb, is_sample = question
        with self._lock:
            request = name if name in self._records else self._newest.get(name, "")
            record = self._records.get(request)
            if not record or record.state == "coming":
                return None, bool(record)
            # Blocks are pushed only once, and only within their lease.
            is_taken = self._pushes and (record.readers - {reader} or request in self._kept)
            if verb == "hold" and (record.state == "void" or is_taken):
                return None, False
            if verb == "done" and reader in record.readers:
                self._read.add(request)
            (record.readers.add if verb == "hold" else record.readers.discard)(reader)
            record.linger_seconds = LINGER_SECONDS if is_sample else record.linger_seconds
            seconds = self._grace_seconds if record.readers else record.linger_seconds
            record.wanted_until = time.monotonic() + seconds
            return record.promise if record.state == "standing" else None, False

    def keep(self, requests: set[str]) -> set[str]:
        """Of those whose blocks the engine is about to free, the ones that a decoder still wants."""
        with self._lock:
            now, records = time.monotonic(), self._records
            kept = {name for name in requests if name in records and now < records[name].wanted_until}
            self._kept |= kept
            for name in requests - kept:
                self.forget(name)
        return kept

    def next_step(self) -> tuple[set[str], set[str]]:
        """Those whose lease can end, and the kept ones whose readers have finished or fallen silent."""
        with self._lock:
            read, self._read, kept = self._read, set(), set(self._kept)
        return read, kept - self.keep(kept)

    def void(self) -> None:
        """For when the cache's contents are dropped, as by a sleep."""
        with self._lock:
            for record in self._records.values():
                record.state = "void"
