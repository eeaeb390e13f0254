"""What a scheduler tells its workers at a step, and what they tell it.

It holds some news back from the engine, and later has the workers report it again. That lets them act first,
and makes the engine look at the connector's output in a step that would otherwise have none.
"""

import traceback
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..formats import Refusal
from .ledger import Promise


@dataclass
class Load:
    """A worker's one record of a request's transfer. Without a confirmed ticket, it starts empty."""

    promise: Promise | None = None
    end: int = 0  # the token after its last
    request_tokens: int = 0
    table_lengths: list[int] = field(default_factory=list)  # in each group, transferred or not
    lora_request: Any = None
    # The worker adds the rest.
    remote: Any = None  # vLLM's own record of the peer
    blocks: list[list[int]] = field(default_factory=list)  # by transferred group, up to the last token
    conversion: Any = None  # from its start on, since the peer may be forgotten meanwhile
    refusal: Refusal | None = None


@dataclass
class Orders:
    loads: dict[str, Load] = field(default_factory=dict)  # by request, as each set is
    sent: set[str] = field(default_factory=set)  # to report: their blocks can be freed
    received: set[str] = field(default_factory=set)  # to give back as `News`: their load is over
    failed: set[str] = field(default_factory=set)  # to report, though no transfer runs for them
    abandoned: set[str] = field(default_factory=set)  # their push has not come, and never will
    read: set[str] = field(default_factory=set)  # a decoder is done with them, so their lease ends
    to_wipe: list[list[list[int]]] = field(default_factory=list)  # by transferred group


@dataclass
class Save:
    """A step's copies to a worker's host buffer. They end before it is pickled to leave that process."""

    copies: list[Future[None]] = field(default_factory=list)
    failure: str = ""

    def wait(self) -> None:
        if failure := self._outcome():
            raise RuntimeError(f"kvpack could not fill the host buffer:\n{failure}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Save, ([], self._outcome())  # an error here would end only the thread that sends outputs

    def _outcome(self) -> str:
        error = next(filter(None, (each.exception() for each in self.copies)), None)
        return "".join(traceback.format_exception(error)) if error else self.failure


class News(NamedTuple):
    digests: dict[str, str]  # by name, of the weights and adapters that have been loaded since the last
    received: set[str]  # as ordered. A MultiConnector may drop a second report of a load.
    saves: list[Save]  # one for each rank that saves

    def aggregate(self, other: "News") -> "News":
        return News(self.digests | other.digests, self.received | other.received, self.saves + other.saves)
