"""Lets a decoder use a transfer only if the blocks held the request's own tokens for the whole of the read.

The bug: a ticket (`kv_transfer_params`) names blocks that the peer frees at the first read or when its lease
ends, and nothing ties it to a prompt. A second, late or misrouted read gets another request's cache.
Releases: 0.31 to 0.36. From 0.35 vLLM declines a read after the lease, by comparing the hosts' clocks.
This file can go when `test_vllm_alone_answers_from_another_prompt` fails, in all its cases, on the oldest
supported release.
"""

import functools
import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from .._adapter import names, prompt
from .._adapter.side_channel import Channel, Reply
from .._handoff.recent import remember
from .._handoff.report import Report
from .._handoff.sides import Group

SPENT_LIMIT, _CHANNEL_LIMIT = 1 << 17, 256
# kvpack adds this to the ticket of a prompt with images or the like, which a decoder may not be sent.
HAS_MEDIA = "kvpack_has_media"
_KEYS = ("remote_host", "remote_port", "remote_engine_id", "remote_request_id")


@dataclass
class Echo:
    """What the scheduler held back, and now has the workers report again, since only they can."""

    sent: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    to_wipe: list[list[list[int]]] = field(default_factory=list)  # discarded loads' blocks, by group


@dataclass
class _Ticket:
    request: Any
    fields: dict[str, Any]  # as it came
    channel: Channel
    claim: Reply
    is_checked: bool = False
    is_allocated: bool = False
    is_claimed: bool = True  # the peer may count this request among its readers
    fault: str | None = None  # why it is not used
    cached_tokens: int = 0
    confirmation: Reply | None = None

    @functools.cached_property
    def key(self) -> bytes:
        named = [self.fields[key] for key in ("remote_engine_id", "remote_request_id", "remote_block_ids")]
        return hashlib.blake2b(ascii(named).encode(), digest_size=12).digest()

    @property
    def is_under_way(self) -> bool:
        """Until its blocks are in the prefix cache."""
        return not self.fault and (
            not self.is_allocated or self.request.status.name == "WAITING_FOR_REMOTE_KVS"
        )

    def release(self) -> Reply | None:
        was_claimed, self.is_claimed = self.is_claimed, False
        return self.channel.ask(self.claim.question[1], -1) if was_claimed else None

    def set(self, **fields: object) -> None:
        self.request.kv_transfer_params = self.request.kv_transfer_params | fields  # siblings may share one


class Tickets:
    """The reading side. Its methods are in the order of a request's life."""

    def __init__(self, config: Any, manager: Any, report: Report, groups: list[Group]) -> None:
        names.SideChannel.of()
        self._config, self._report, self._groups = config, report, groups
        self._has_states = not all(group.is_by_token for group in groups)
        self._tables, self._free = manager.get_block_ids, manager.free
        self._tickets: dict[str, _Ticket] = {}  # by request, until it finishes
        self._reading: dict[str, _Ticket] = {}  # from the read on, also past an abort
        self._unconfirmed: dict[str, _Ticket] = {}
        self._spent = OrderedDict[bytes, None]()  # of peers that keep no ledger
        self._owners: dict[bytes, _Ticket] = {}  # the first of the requests that came with one ticket
        self._channels = OrderedDict[str, Channel]()
        self._doomed: set[str] = set()  # requests that can neither load nor compute their prompt

    def claim(self, request: Any) -> None:
        fields = request.kv_transfer_params or {}
        is_read = fields.get("do_remote_prefill") or fields.get(
            "do_remote_decode"
        )  # the latter between turns
        if not (is_read and fields.get("remote_block_ids") and all(key in fields for key in _KEYS)):
            return
        peer = ascii([fields[key] for key in _KEYS[:3]])
        channel = self._channels.get(peer)
        if not (channel and channel.is_open()):
            channel = Channel(fields["remote_host"], fields["remote_port"])
        remember(self._channels, peer, channel, _CHANNEL_LIMIT)
        claim = channel.ask(str(fields["remote_request_id"]), +1)
        ticket = self._tickets[request.request_id] = _Ticket(request, dict(fields), channel, claim)
        self._owners.setdefault(ticket.key, ticket)

    def is_ready(self, request: Any) -> bool:
        """False while the request must wait for its peer's answer, or for a sibling's blocks."""
        ticket = self._tickets.get(request.request_id)
        if ticket is None or ticket.is_checked or ticket.is_allocated:
            return True
        if ticket.channel.wait(ticket.claim) == "pending":
            return False
        if ticket.claim.state == "stock":
            owner = self._owners.get(ticket.key, ticket)
            return owner is ticket or not owner.is_under_way
        ticket.is_checked = True
        if ticket.claim.record is None:
            self._drop(ticket, "expired" if ticket.claim.state == "answered" else "unreachable")
        elif fault := self._compare(ticket):
            self._drop(ticket, fault)
        else:  # vLLM's own check of the lease would fail reads that are sound
            ticket.set(remote_num_tokens=ticket.claim.record[0].tokens, remote_blocks_expiry_time=None)
        return True

    def _compare(self, ticket: _Ticket) -> str | None:
        assert ticket.claim.record
        request, held = ticket.request, ticket.claim.record[0]
        if held.tokens > request.num_prompt_tokens:
            return "length"
        own = prompt.contents(self._config, request, held.tokens, ticket.fields["remote_block_ids"])
        is_other = own.text != held.text or (own.media != held.media and prompt.has_its_media(request))
        return "other_prompt" if is_other else None

    def tokens_to_load(self, request: Any, cached: int, count: int) -> int:
        """Of the `count` that vLLM would load after the `cached` ones."""
        if not (ticket := self._tickets.get(request.request_id)) or ticket.is_allocated:
            return count
        held, end = request.kv_transfer_params.get("remote_num_tokens"), cached + count
        if not ticket.fault and ticket.claim.state == "stock" and ticket.key in self._spent:
            self._drop(ticket, "second_use")
        if not ticket.fault and count and isinstance(held, int):
            # vLLM computes a request's last token again, unless that would spoil a recurrent state.
            fits = held == end if self._has_states else held >= min(end, request.num_tokens - 1)
            if not fits or held > request.num_prompt_tokens:
                self._drop(ticket, "length")
        ticket.cached_tokens = cached
        return 0 if ticket.fault and self._can_compute(ticket) else count

    def allocated(self, request: Any, count: int) -> int:
        """Gives how many of those tokens are read."""
        if not (ticket := self._tickets.get(request.request_id)) or ticket.is_allocated:
            return count
        ticket.is_allocated = True
        if ticket.fault:
            self._doomed |= {request.request_id} if count else set()
            return 0
        self._spend(ticket)
        if count:
            self._reading[request.request_id] = ticket
        else:
            ticket.release()
        return count

    def hold_back(self, received: set[str], failed: set[str]) -> set[str]:
        """Of the loads that the workers report, those that the engine must not hear of yet."""
        tickets = {name: self._reading.pop(name) for name in received if name in self._reading}
        for ticket in tickets.values():
            ticket.confirmation = ticket.confirmation or ticket.release()
            ticket.set(remote_block_ids=None)  # or vLLM would wait for a read-back again after a preemption
        for name, ticket in tickets.items():
            if name in failed or ticket.claim.state == "stock":
                continue
            if not ticket.fault and not self._is_confirmed(ticket):
                self._unconfirmed[name] = ticket
            elif ticket.fault and not ticket.request.is_finished():  # the workers have wiped its blocks
                self._free(ticket.request)
                ticket.request.num_computed_tokens = 0
        return received & self._unconfirmed.keys()

    def _is_confirmed(self, ticket: _Ticket) -> bool | None:
        """None while the answer is on its way."""
        assert ticket.confirmation
        is_pending = ticket.channel.wait(ticket.confirmation) == "pending"
        return None if is_pending else ticket.confirmation.record == ticket.claim.record

    def fill(self, echo: Echo) -> None:
        """At each step."""
        for name, ticket in list(self._unconfirmed.items()):
            if (is_confirmed := self._is_confirmed(ticket)) is None:
                continue
            self._reading[name] = self._unconfirmed.pop(name)
            echo.received.add(name)
            if not is_confirmed:
                self._drop(ticket, "freed_in_read" if ticket.channel.is_open() else "unreachable")
                tables, cached = self._tables(name), ticket.cached_tokens
                echo.to_wipe.append([tables[g.position][-(-cached // g.block_size) :] for g in self._groups])
                self._doomed |= set() if self._can_compute(ticket) else {name}
        echo.received |= self._doomed
        echo.failed, self._doomed = self._doomed, set()

    def finished(self, request: Any) -> None:
        if not (ticket := self._tickets.pop(request.request_id, None)):
            return
        owner = self._owners.get(ticket.key, ticket)
        if owner is ticket:
            self._owners.pop(ticket.key, None)
        if ticket.is_allocated:
            return
        # vLLM is about to tell the peer to free the blocks, which may be another request's.
        if ticket.fault or owner is not ticket or ticket.key in self._spent:
            ticket.set(do_remote_prefill=False)
        else:
            self._spend(ticket)
        ticket.release()

    def _spend(self, ticket: _Ticket) -> None:
        if ticket.claim.state != "answered":
            remember(self._spent, ticket.key, None, SPENT_LIMIT)

    def _can_compute(self, ticket: _Ticket) -> bool:
        return not ticket.fields.get(HAS_MEDIA) or prompt.has_its_media(ticket.request)

    def _drop(self, ticket: _Ticket, fault: str) -> None:
        """Without blocks in its ticket, vLLM neither reads them nor tells the peer to free them."""
        ticket.fault, ticket.is_checked = fault, True
        ticket.set(remote_block_ids=None)
        ticket.release()
        address = ascii(f"{ticket.fields['remote_host']}:{ticket.fields['remote_port']}")[1:-1]
        self._report.unused_ticket(address, fault, self._can_compute(ticket))
