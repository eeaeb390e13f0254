"""A decoder's side of the tickets. Each has one record here, from its request's arrival to its load's end."""

import copy
import os
import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakSet

from ..compat import Group
from ..handshake import TIMEOUT_SECONDS
from ..report import Report
from . import prompt, requests
from .ledger import Promise, Question, push_name
from .orders import Load, Orders
from .wire import Channel, Reply

# kvpack adds this to the ticket of a prompt with images or the like, which a decoder may not be sent.
HAS_MEDIA = "kvpack_has_media"
_POLL_SHARE = 0.05  # while its prefill runs, a request asks again after this share of its wait so far
_RENEWAL_SECONDS = 5.0  # and so often while it waits for room, which makes the peer keep the blocks
_TRUSTED_SHARE = 0.25  # of a promise's time, within which a read need not be confirmed
_KEYS = {"remote_host", "remote_port", "remote_engine_id", "remote_request_id"}


@dataclass
class _Ticket:
    request: Any
    channel: Channel
    reply: Reply  # to the latest question
    is_early: bool  # a router that pushes may send to both servers at once, and so makes the ticket up
    state: Literal["waiting", "dropped", "reading", "abandoned", "confirming", "confirmed"] = "waiting"
    since: float = field(default_factory=time.monotonic)  # it has been waiting, or reading
    promise: Promise | None = None  # while it is known to be for this prompt
    cached_tokens: int = 0

    def ask(self, verb: Literal["hold", "drop", "done"]) -> None:
        name = self.promise.fields["remote_request_id"] if self.promise else self.reply.question.name
        self.reply = self.channel.ask(self.reply.question._replace(name=name, verb=verb))

    def set(self, **fields: object) -> None:
        self.request.kv_transfer_params = self.request.kv_transfer_params | fields  # samples may share one


class Reader:
    """Its methods are in the order of a request's life."""

    def __init__(self, nixl: Any, manager: Any, groups: list[Group], report: Report, pushes: bool) -> None:
        self._nixl, self._manager, self._groups, self._report = nixl, manager, groups, report
        self._pushes, self._orders = pushes, Orders()
        self._channels, self._tickets = dict[str, Channel](), dict[str, _Ticket]()
        self._blind: WeakSet[Any] = WeakSet()  # requests whose images or the like only the peer was sent

    def claim(self, request: Any) -> None:
        fields = request.kv_transfer_params
        is_read_back = fields.get("do_remote_decode") and fields.get("remote_block_ids")
        if not ((fields.get("do_remote_prefill") or is_read_back) and fields.keys() >= _KEYS):
            return
        is_whole = prompt.has_its_media(request) and (request.mm_features or not fields.get(HAS_MEDIA))
        if not (is_whole or is_read_back):
            self._note_blind(request)
        address = f"{fields['remote_host']}:{fields['remote_port']}"
        if not ((channel := self._channels.get(address)) and channel.is_open()):
            self._channels = {key: each for key, each in self._channels.items() if each.is_open()}
            channel = self._channels[address] = Channel(fields["remote_host"], fields["remote_port"])
        is_early = self._pushes and not fields.get("remote_block_ids")
        name = push_name(request) if is_early else str(fields["remote_request_id"])
        is_sample = bool(re.match(r"\d+_", request.request_id))  # as vLLM names them
        reply = channel.ask(Question(name, os.urandom(8), "hold", is_sample))
        if reply.state != "stranger":
            self._tickets[request.request_id] = _Ticket(request, channel, reply, is_early)

    def _note_blind(self, request: Any) -> None:
        """Its hashes cannot tell its images from another request's."""
        self._blind.add(request)
        requests.isolate(request)

    def is_ready(self, request: Any) -> bool:
        """False while the request must wait for its peer."""
        if not ((ticket := self._tickets.get(request.request_id)) and ticket.state == "waiting"):
            return True
        reply, state = ticket.reply, ticket.channel.wait(ticket.reply)
        may_come = ticket.is_early and state == "answered" and _age(ticket.since) < TIMEOUT_SECONDS
        if state == "stranger":  # the workers refuse it, or leave a pair of GPUs to vLLM
            del self._tickets[request.request_id]
        elif state == "pending" or (not (reply.promise or ticket.promise) and (reply.is_coming or may_come)):
            return False
        elif reply.promise and not ticket.promise:
            was_blind = request in self._blind
            self._compare(ticket, reply.promise)
            return was_blind or request not in self._blind  # or vLLM must look in its prefix cache again
        elif not reply.promise or reply.promise != ticket.promise:
            self._drop(ticket, "expired" if state == "answered" else state)
        return True

    def _compare(self, ticket: _Ticket, promise: Promise) -> None:
        ticket.promise, request, held = promise, ticket.request, promise.contents
        own = prompt.contents(self._nixl.vllm_config, request, held.tokens)
        if own.text != held.text:
            if prompt.has_its_media(request):  # the ticket's media are another prompt's
                self._blind.discard(request)
            self._drop(ticket, "length" if held.tokens > request.num_prompt_tokens else "other_prompt")
        elif any(digest and digest != held.media.get(place) for place, digest in own.media.items()):
            self._drop(ticket, "other_prompt")
        else:
            if held.media.keys() - own.media.keys():  # a router may have dropped HAS_MEDIA
                self._note_blind(request)
            # vLLM's own check of the lease would fail reads that are sound.
            ticket.set(**promise.fields, remote_num_tokens=held.tokens, remote_blocks_expiry_time=None)

    def tokens_to_load(self, request: Any, cached: int, count: int) -> int:
        """Of the `count` that vLLM would load after the `cached` ones."""
        if not (ticket := self._tickets.get(request.request_id)):
            return count
        ticket.cached_tokens = cached
        if ticket.promise and count:
            held = ticket.promise.contents.tokens
            must_be_exact = self._pushes or not all(group.is_by_token for group in self._groups)
            if held <= request.num_prompt_tokens and (held == cached + count or not must_be_exact):
                return max(0, min(count, held - cached))
            self._drop(ticket, "length")
        return 0

    def may_compute(self, request: Any) -> bool:
        """Asked when a request is about to start with no load, also after a preemption. If not, it fails."""
        if request in self._blind and requests.fail(request):
            self._report.missing_media()
        return request not in self._blind

    def allocated(self, request: Any, count: int) -> int:
        """Gives how many of those tokens come from the peer."""
        if not (ticket := self._tickets.get(name := request.request_id)):
            return count
        if not (ticket.promise and count):
            self._orders.failed |= {name} if count else set()
            self.close(request, is_finished=False)
            return 0
        ticket.state, ticket.since = "reading", time.monotonic()
        if self._pushes:  # so that the lease ends, after which nothing is pushed
            self._nixl._stop_heartbeat(name)
        else:  # NIXL's notice would free the blocks under other readers, but as a heartbeat it is void
            ticket.set(remote_request_id="HB:")
        end, tables = ticket.cached_tokens + count, list(map(len, self._manager.get_block_ids(name)))
        self._orders.loads[name] = Load(ticket.promise, end, request.num_tokens, tables, request.lora_request)
        return count

    def close(self, request: Any, is_finished: bool) -> None:
        """For one that loads nothing. Without blocks in its ticket, vLLM tells the peer nothing either."""
        if (ticket := self._tickets.get(request.request_id)) and ticket.state in ("waiting", "dropped"):
            del self._tickets[request.request_id]
            ticket.ask("done" if ticket.state == "waiting" else "drop")
            ticket.set(remote_block_ids=None)
            if is_finished or self._pushes:  # else vLLM does this itself
                ticket.set(do_remote_prefill=False)

    def next_orders(self) -> Orders:
        """At each step."""
        for channel in self._channels.values():
            channel.catch_up()
        for name, ticket in list(self._tickets.items()):
            self.is_ready(ticket.request)  # also far back in the queue
            seconds = ticket.promise.seconds if ticket.promise else 0
            pause = _RENEWAL_SECONDS if ticket.promise else _POLL_SHARE * _age(ticket.since)
            if ticket.state == "waiting" and ticket.reply.state == "answered":
                if _age(ticket.reply.asked_at) > pause:
                    ticket.ask("hold")
            elif ticket.state == "reading" and self._pushes and _age(ticket.since) > 2 * seconds:
                ticket.state = "abandoned"
                self._orders.abandoned.add(name)
            elif ticket.state == "confirming" and ticket.channel.wait(ticket.reply) != "pending":
                self._confirm(name, ticket)
        orders, self._orders = self._orders, Orders()
        return orders

    def hold_back(self, received: set[str], failed: set[str]) -> set[str]:
        """Of the loads that the workers report, those that the engine must not hear of yet."""
        for name in received & self._tickets.keys():
            ticket = self._tickets.pop(name)
            if ticket.state in ("reading", "abandoned") and ticket.promise:
                # A quick read needs no confirming, as long as both clocks tick.
                is_quick = _age(ticket.reply.asked_at) < ticket.promise.seconds * _TRUSTED_SHARE
                ticket.ask("drop" if name in failed else "done")
                ticket.set(remote_block_ids=None)  # or vLLM would wait for a read-back again if preempted
                if not (is_quick or name in failed):
                    ticket.state, self._tickets[name] = "confirming", ticket
            elif not (ticket.promise or name in failed or ticket.request.is_finished()):
                self._manager.free(ticket.request)  # its load was discarded, so it starts again with nothing
                ticket.request.num_computed_tokens = 0
        return received & self._tickets.keys()

    def _confirm(self, name: str, ticket: _Ticket) -> None:
        if ticket.reply.promise != ticket.promise:
            self._drop(ticket, "freed_in_read" if ticket.reply.state == "answered" else "unreachable")
            # A prefix-cache hit before a load ends on the edge of a block.
            tables, hit = self._manager.get_block_ids(name), ticket.cached_tokens
            self._orders.to_wipe.append([tables[it.position][hit // it.block_size :] for it in self._groups])
        ticket.state = "confirmed"
        self._orders.received.add(name)

    def _drop(self, ticket: _Ticket, fault: str) -> None:
        request = ticket.request
        ticket.ask("drop")
        ticket.state, ticket.promise = "dropped", None
        ticket.set(remote_block_ids=None, remote_num_tokens=None, mrope_position_delta=None)
        # From 0.35 the model's runner takes positions from the ticket as it came.
        sampling = request.sampling_params = copy.copy(request.sampling_params)
        sampling.extra_args = sampling.extra_args | {"kv_transfer_params": request.kv_transfer_params}
        self._nixl._stop_heartbeat(request.request_id)
        self._report.unused_ticket(ticket.channel.address, fault, request not in self._blind)


def _age(moment: float) -> float:
    return time.monotonic() - moment
