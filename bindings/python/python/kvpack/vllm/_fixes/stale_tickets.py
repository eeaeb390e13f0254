"""Lets a decoder use a transfer only if the blocks held the request's own tokens for the whole of the read.

The bug: a ticket (`kv_transfer_params`) names blocks that the peer frees at the first read or when its lease
ends, and nothing ties it to a prompt. A second, late or misrouted read gets another request's cache.
Releases: 0.31 to 0.36. From 0.35 vLLM declines a read after the lease, by comparing the hosts' clocks.
This file can go when `test_vllm_alone_answers_from_another_prompt` fails, in all its cases, on the oldest
supported release.
"""

import functools
import hashlib
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from .._adapter import names, prompt
from .._adapter.side_channel import Channel, Reply
from .._handoff.echo import Echo
from .._handoff.ledger import Contents
from .._handoff.recent import remember
from .._handoff.report import Report
from .._handoff.sides import Group

SPENT_LIMIT, _CHANNEL_LIMIT = 1 << 17, 256
# A request that waits for room asks again so often, which also makes the peer keep its blocks.
_RENEWAL_SECONDS = 5.0
# The part of a peer's promise, as this host measures it, within which a read is not asked about again.
_TRUSTED_SHARE = 0.25
# kvpack adds this to the ticket of a prompt with images or the like, which a decoder may not be sent.
HAS_MEDIA = "kvpack_has_media"
_KEYS = ("remote_host", "remote_port", "remote_engine_id", "remote_request_id")


@dataclass
class _Ticket:
    request: Any
    fields: dict[str, Any]  # as it came
    channel: Channel
    claim: Reply  # the peer's word before the read
    confirmation: Reply | None = None  # and after it, which is also the end of the claim
    compared: Reply | None = None
    own: Contents | None = None  # what the request needs the blocks to hold
    is_allocated: bool = False
    cached_tokens: int = 0
    fault: str | None = None  # why it is not used
    can_compute: bool = True
    siblings: list["_Ticket"] = field(default_factory=list)  # that wait for a copy of its blocks

    @functools.cached_property
    def key(self) -> bytes:
        named = [self.fields[key] for key in ("remote_engine_id", "remote_request_id", "remote_block_ids")]
        return hashlib.blake2b(ascii(named).encode(), digest_size=12).digest()

    def release(self) -> Reply:
        self.confirmation = self.confirmation or self.channel.ask(self.claim.question[1], -1)
        return self.confirmation

    def set(self, **fields: object) -> None:
        self.request.kv_transfer_params = self.request.kv_transfer_params | fields  # siblings may share one


class Tickets:
    """The reading side. Its methods are in the order of a request's life."""

    def __init__(self, config: Any, manager: Any, report: Report, groups: list[Group], copies: bool) -> None:
        names.SideChannel.of()
        self._config, self._report, self._groups, self._copies = config, report, groups, copies and groups
        self._tables, self._free = manager.get_block_ids, manager.free
        self._channels, self._echo = OrderedDict[str, Channel](), Echo()
        # By request: until it finishes; in the read, also past an abort; and after the read, until the echo.
        self._tickets, self._reading, self._held = (dict[str, _Ticket]() for _ in range(3))
        self._unconfirmed: set[str] = set()
        # For peers that keep no ledger: the first request that came with a ticket, and the used tickets.
        self._owners, self._spent = dict[bytes, _Ticket](), OrderedDict[bytes, None]()

    def claim(self, request: Any) -> None:
        fields = request.kv_transfer_params or {}
        is_read = fields.get("do_remote_prefill") or fields.get("do_remote_decode")  # or read back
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
        if isinstance(tokens := fields.get("remote_num_tokens"), int) and claim.state == "pending":
            ticket.own = prompt.contents(self._config, request, tokens, fields)  # while the question travels

    def is_ready(self, request: Any) -> bool:
        """False while the request must wait for its peer's answer, or for an earlier one with its ticket."""
        ticket = self._tickets.get(request.request_id)
        if ticket is None or ticket.fault or ticket.is_allocated:
            return True
        is_old = ticket.claim.promise and time.monotonic() > ticket.claim.asked_at + _RENEWAL_SECONDS
        if is_old and ticket.compared in (None, ticket.claim):  # a renewal is looked at before the next
            ticket.claim = ticket.channel.ask(ticket.claim.question[1], 0)
        state = ticket.channel.wait(ticket.claim)
        if state == "stock" and (owner := self._owners.get(ticket.key, ticket)) is not ticket:
            is_loading = owner.request.status.name == "WAITING_FOR_REMOTE_KVS"  # and then in the prefix cache
            return bool(owner.fault or self._leader(ticket) or (owner.is_allocated and not is_loading))
        if state == "unreachable" or (state == "answered" and not ticket.claim.promise):
            self._drop(ticket, "expired" if state == "answered" else state)
        elif state == "answered" and ticket.compared is not ticket.claim:
            self._compare(ticket)
        return state != "pending"

    def _compare(self, ticket: _Ticket) -> None:
        assert ticket.claim.promise
        ticket.compared, request, held = ticket.claim, ticket.request, ticket.claim.promise.contents
        own = ticket.own
        if own is None or own.tokens != held.tokens:
            own = prompt.contents(self._config, request, held.tokens, ticket.fields)
        if own.text != held.text:
            ticket.fields.pop(HAS_MEDIA, None)  # which is another prompt's
            self._drop(ticket, "length" if held.tokens > request.num_prompt_tokens else "other_prompt")
        elif any(digest and digest != held.media.get(place) for place, digest in own.media.items()):
            self._drop(ticket, "other_prompt")
        else:  # vLLM's own check of the lease would fail reads that are sound
            ticket.set(remote_num_tokens=held.tokens, remote_blocks_expiry_time=None)

    def _leader(self, ticket: _Ticket) -> _Ticket | None:
        """The sibling that is reading the same prompt from a peer without a ledger, if it can be copied."""
        owner = self._owners.get(ticket.key, ticket)
        if not (self._copies and ticket.claim.state == "stock" and owner.request.request_id in self._reading):
            return None
        pair = owner.request, ticket.request
        first, second = (
            prompt.contents(self._config, it, it.num_prompt_tokens, ticket.fields) for it in pair
        )
        return owner if first == second else None

    def tokens_to_load(self, request: Any, cached: int, count: int) -> int:
        """Of the `count` that vLLM would load after the `cached` ones."""
        if not (ticket := self._tickets.get(request.request_id)) or ticket.is_allocated:
            return count
        ticket.cached_tokens = cached
        held, end = request.kv_transfer_params.get("remote_num_tokens"), cached + count
        is_spent = not ticket.fault and ticket.claim.state == "stock" and ticket.key in self._spent
        if is_spent and not (count and self._leader(ticket)):
            self._drop(ticket, "second_use")
        if not ticket.fault and count and isinstance(held, int):
            # vLLM computes a request's last token again, unless that would spoil a recurrent state.
            has_states = not all(group.is_by_token for group in self._groups)
            fits = held == end if has_states else held >= min(end, request.num_tokens - 1)
            if not fits or held > request.num_prompt_tokens:
                self._drop(ticket, "length")
        return 0 if ticket.fault and ticket.can_compute else count

    def allocated(self, request: Any, count: int) -> int:
        """Gives how many of those tokens are read from the peer."""
        if not (ticket := self._tickets.get(request.request_id)) or ticket.is_allocated:
            return count
        ticket.is_allocated = True
        if not ticket.fault and (leader := self._leader(ticket)):
            leader.siblings += [ticket] if count else []
            self._drop(ticket, "second_use", is_copied=True)
        elif ticket.fault and count:
            self._echo.failed.add(request.request_id)
        if ticket.fault:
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
            ticket.release()
            ticket.set(remote_block_ids=None)  # or vLLM would wait for a read-back again after a preemption
        for name, ticket in tickets.items():
            siblings = {each.request.request_id: each.cached_tokens for each in ticket.siblings}
            if name in failed:
                self._echo.failed |= siblings.keys()
            elif siblings:
                self._echo.to_copy += [
                    (self._blocks(name, n), self._blocks(it, n)) for it, n in siblings.items()
                ]
                self._echo.received |= {name, *siblings}
                self._held[name] = ticket
            elif ticket.claim.state != "stock" and not self._is_confirmed(ticket):
                self._unconfirmed.add(name)
                self._held[name] = ticket
        return tickets.keys() & self._held.keys()

    def _is_confirmed(self, ticket: _Ticket) -> bool | None:
        """None while the answer is on its way. A quick read needs none, as long as both clocks tick."""
        claim = ticket.claim
        if claim.promise and time.monotonic() < claim.asked_at + claim.promise.seconds * _TRUSTED_SHARE:
            return True
        is_pending = ticket.channel.wait(ticket.release()) == "pending"
        return None if is_pending else ticket.release().promise == claim.promise

    def next_echo(self) -> Echo:
        """At each step."""
        echo, self._echo = self._echo, Echo()
        for name in list(self._unconfirmed):
            if (is_confirmed := self._is_confirmed(ticket := self._held[name])) is None:
                continue
            self._unconfirmed.remove(name)
            if not is_confirmed:
                self._drop(ticket, "freed_in_read" if ticket.release().state == "answered" else "unreachable")
                echo.to_wipe.append(self._blocks(name, ticket.cached_tokens))
            if ticket.can_compute:
                echo.received.add(name)
            else:
                echo.failed.add(self._held.pop(name).request.request_id)
        return echo

    def let_through(self, received: set[str]) -> None:
        """When their echo is back. A request whose load was discarded starts again with nothing."""
        for name in received:
            if (ticket := self._held.pop(name, None)) and ticket.fault and not ticket.request.is_finished():
                self._free(ticket.request)
                ticket.request.num_computed_tokens = 0

    def finished(self, request: Any) -> None:
        if not (ticket := self._tickets.pop(request.request_id, None)):
            return
        if (owner := self._owners.get(ticket.key, ticket)) is ticket:
            self._owners.pop(ticket.key, None)
        if ticket.is_allocated:
            return
        # vLLM is about to tell the peer to free the blocks, which may be another request's.
        if ticket.fault or owner is not ticket or ticket.key in self._spent:
            ticket.set(do_remote_prefill=False)
        else:
            self._spend(ticket)
        ticket.release()

    def _blocks(self, request: str, first_token: int) -> list[list[int]]:
        """Those that a load fills. A prefix-cache hit before one ends on the edge of a block."""
        tables = self._tables(request)
        return [tables[group.position][first_token // group.block_size :] for group in self._groups]

    def _spend(self, ticket: _Ticket) -> None:
        if ticket.claim.state != "answered":
            remember(self._spent, ticket.key, None, SPENT_LIMIT)

    def _drop(self, ticket: _Ticket, fault: str, is_copied: bool = False) -> None:
        """Without blocks in its ticket, vLLM neither reads them nor tells the peer to free them."""
        request = ticket.request
        is_whole = bool(request.mm_features) or not ticket.fields.get(HAS_MEDIA)
        ticket.fault, ticket.can_compute = fault, is_whole and prompt.has_its_media(request)
        ticket.set(remote_block_ids=None, remote_num_tokens=None)
        ticket.release()
        address = ascii(f"{ticket.fields['remote_host']}:{ticket.fields['remote_port']}")[1:-1]
        outcome = "copied" if is_copied else "computed" if ticket.can_compute else "failed"
        self._report.unused_ticket(address, fault, outcome)
