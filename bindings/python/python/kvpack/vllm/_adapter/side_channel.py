"""Carries questions about tickets over NIXL's side channel, so that no other port has to be open.

vLLM's listener answers `(GET_META_MSG, stage, rank)` by looking the last two up. kvpack gives it a table
that also has the stage "kvpack". That would kill a stock listener, so a decoder first asks for the handshake.
"""

import contextlib
import inspect
import itertools
import math
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq

from .._handoff.ledger import Ledger, Promise
from . import names

TIMEOUT_SECONDS = 5.0
# So long the scheduler waits for an answer. A later one is picked up at a later step.
_PATIENCE_SECONDS = 0.002
_STAGE, _FIELD = "kvpack", "kvpack_tickets"
_Question = tuple[int, str, int]  # its number, the request, and the change in its readers
_ANSWERS = msgspec.msgpack.Decoder(tuple[int, Promise | None])


def serve(scheduler: names.Listener, ledger: Ledger) -> None:
    stock = scheduler._nixl_handshake_listener
    if next(iter(inspect.signature(stock).parameters)) != "encoded_data":
        raise TypeError("vLLM's listener is not given its payloads as kvpack knows")
    scheduler._nixl_handshake_listener = lambda payloads, *a, **kw: stock(_Table(payloads, ledger), *a, **kw)


@dataclass
class _Table:
    payloads: Any
    ledger: Ledger

    def __getitem__(self, key: tuple[object, Any]) -> bytes:
        if key[0] != _STAGE:
            return bytes(msgspec.msgpack.encode(msgspec.msgpack.decode(self.payloads[key]) | {_FIELD: 1}))
        with contextlib.suppress(msgspec.ValidationError):  # which must not end the listener's thread
            number, request, more_readers = msgspec.convert(key[1], _Question)
            return bytes(msgspec.msgpack.encode((number, self.ledger.answer(request, more_readers))))
        return b""


@dataclass
class Reply:
    question: _Question
    asked_at: float = field(default_factory=time.monotonic)
    # "pending", "answered", "stock" from a peer that keeps no ledger, or "unreachable"
    state: str = "pending"
    promise: Promise | None = None  # None if the peer does not hold the blocks


class Channel:
    """To one process. It never reconnects, since what comes up at that address next may have no kvpack."""

    def __init__(self, host: object, port: object) -> None:
        self._state, self._numbers, self._pending = "pending", itertools.count(), dict[int, Reply]()
        self._verb = names.SideChannel.of().GET_META_MSG
        try:
            self._socket = socket = zmq.Context.instance().socket(zmq.DEALER)
            weakref.finalize(self, socket.close)
            socket.linger, socket.reconnect_ivl, socket.sndhwm, socket.rcvhwm = 0, -1, 0, 0
            socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.ipv6 = 1, 60, ":" in str(host)
            socket.connect(f"tcp://[{host}]:{port}" if socket.ipv6 else f"tcp://{host}:{port}")
            self._send(0, 0)
        except (zmq.ZMQError, ValueError):
            self._end("unreachable")

    def is_open(self) -> bool:
        return self._state != "unreachable" and bool(self._socket.poll(0, zmq.POLLOUT))

    def ask(self, request: str, more_readers: int) -> Reply:
        reply = Reply((next(self._numbers), request, more_readers))
        if self._state in ("stock", "unreachable"):
            reply.state = self._state
        else:
            self._pending[reply.question[0]] = reply
        if self._state == "answered":
            self._send(_STAGE, reply.question)
        return reply

    def wait(self, reply: Reply) -> str:
        """Briefly. Gives the reply's state."""
        while reply.state == "pending":
            age = time.monotonic() - reply.asked_at
            if self._socket.poll(math.ceil(1000 * max(0, _PATIENCE_SECONDS - age))):
                self._receive(self._socket.recv_multipart())
            elif age > TIMEOUT_SECONDS or not self.is_open():
                self._end("unreachable")
            else:
                break
        return reply.state

    def _send(self, stage: object, rank: object) -> None:
        try:
            message = msgspec.msgpack.encode((self._verb, stage, rank))
            self._socket.send_multipart([b"", message], zmq.NOBLOCK)
        except (zmq.ZMQError, UnicodeError):
            self._end("unreachable")

    def _receive(self, frames: list[bytes]) -> None:
        try:
            if self._state == "answered":
                number, promise = _ANSWERS.decode(frames[1])
                reply = self._pending.pop(number)
                reply.state, reply.promise = "answered", promise
            elif _FIELD in msgspec.msgpack.decode(frames[1], type=dict):
                self._state = "answered"
                for reply in list(self._pending.values()):
                    reply.asked_at = time.monotonic()
                    self._send(_STAGE, reply.question)
            else:
                self._end("stock")
        except (msgspec.DecodeError, LookupError):
            self._end("unreachable")

    def _end(self, state: str) -> None:
        self._state = state
        while self._pending:
            self._pending.popitem()[1].state = state
