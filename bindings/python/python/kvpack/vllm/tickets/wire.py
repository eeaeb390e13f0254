"""Carries questions about tickets over NIXL's side channel, so that no other port has to be open.

vLLM's listener answers `(GET_META_MSG, stage, rank)` by looking the last two up. kvpack gives it a table
that also has the stage "kvpack". That would kill a stock listener, so a decoder first asks for the handshake.

vLLM must not hear that a read has ended until it is confirmed, or that blocks can be freed while anyone reads
them. A decoder's `done` therefore takes the place of NIXL's notice, which vLLM expects once for each ticket.
"""

import itertools
import math
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG

from .. import handshake
from ..compat import replace_method
from .ledger import Ledger, Promise, Question

# So long the scheduler waits for an answer. A later one is picked up at a later step.
_PATIENCE_SECONDS = 0.002
_STAGE = "kvpack"
_ANSWERS = msgspec.msgpack.Decoder(tuple[int, Promise | None, bool])
# A stranger does not run this release of kvpack.
_State = Literal["pending", "answered", "stranger", "unreachable"]


def serve(nixl: Any, ledger: Ledger) -> None:
    def listen(stock: Any, payloads: Any, *args: Any, **kwargs: Any) -> None:
        stock(_Table(payloads, ledger), *args, **kwargs)

    replace_method(nixl, "_nixl_handshake_listener", listen)


@dataclass
class _Table:
    payloads: Any
    ledger: Ledger

    def __getitem__(self, key: tuple[object, Any]) -> Any:
        try:
            if key[0] != _STAGE:
                return self.payloads[key]
            number, question = msgspec.convert(key[1], tuple[int, Question])
        except (KeyError, TypeError, msgspec.ValidationError):  # which must not end the listener's thread
            return b""
        return msgspec.msgpack.encode((number, *self.ledger.answer(question)))


@dataclass
class Reply:
    question: Question
    state: _State
    asked_at: float = field(default_factory=time.monotonic)
    promise: Promise | None = None  # None if the peer does not hold the blocks
    is_coming: bool = False  # whether it is still computing them


class Channel:
    """To one process. It never reconnects, since what comes up at that address next may have no kvpack."""

    def __init__(self, host: object, port: object) -> None:
        self._state: _State = "pending"
        self.address, self._numbers, self._pending = f"{host}:{port}", itertools.count(), dict[int, Reply]()
        self._socket = socket = zmq.Context.instance().socket(zmq.DEALER)
        endings = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
        self._endings = socket.get_monitor_socket(endings, f"inproc://{uuid.uuid4()}")
        socket.reconnect_ivl, socket.sndhwm, socket.rcvhwm = -1, 0, 0
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
        try:
            handshake.connect(socket, host, port)
            self._send(0, 0)
        except (zmq.ZMQError, ValueError):
            self._end("unreachable")

    def __del__(self) -> None:
        self._socket.disable_monitor()  # or its next event would block the thread that serves all channels
        self._endings.close()
        self._socket.close()

    def is_open(self) -> bool:
        return self._state != "unreachable" and not self._endings.poll(0)

    def ask(self, question: Question) -> Reply:
        if self._state in ("stranger", "unreachable"):
            return Reply(question, self._state)
        number = next(self._numbers)
        reply = self._pending[number] = Reply(question, "pending")
        if self._state == "answered":
            self._send(_STAGE, (number, question))
        return reply

    def wait(self, reply: Reply) -> _State:
        """Briefly. Gives the reply's state."""
        while reply.state == "pending":
            age = time.monotonic() - reply.asked_at
            if self._socket.poll(math.ceil(1000 * max(0, _PATIENCE_SECONDS - age))):
                self._receive(self._socket.recv_multipart())
            elif age > handshake.TIMEOUT_SECONDS or not self.is_open():
                self._end("unreachable")
            else:
                break
        return reply.state

    def catch_up(self) -> None:
        """Questions wait for the handshake's answer, also if their request has ended."""
        if self._state == "pending":
            self.wait(self._pending[0])

    def _send(self, stage: object, rank: object) -> None:
        try:
            message = msgspec.msgpack.encode((GET_META_MSG, stage, rank))
            self._socket.send_multipart([b"", message], zmq.NOBLOCK)
        except (zmq.ZMQError, UnicodeError):
            self._end("unreachable")

    def _receive(self, frames: list[bytes]) -> None:
        try:
            if self._state == "answered":
                number, promise, is_coming = _ANSWERS.decode(frames[1])
                reply = self._pending.pop(number)
                reply.state, reply.promise, reply.is_coming = "answered", promise, is_coming
            elif handshake.is_announced(handshake.decode(frames[1])):
                self._state = "answered"
                for number, reply in list(self._pending.items()):
                    reply.asked_at = time.monotonic()
                    self._send(_STAGE, (number, reply.question))
            else:
                self._end("stranger")
        except (AttributeError, LookupError, TypeError, msgspec.DecodeError):
            self._end("unreachable")

    def _end(self, state: _State) -> None:
        self._state = state
        while self._pending:
            self._pending.popitem()[1].state = state
