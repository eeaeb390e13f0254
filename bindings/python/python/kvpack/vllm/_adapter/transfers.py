"""The methods of NIXL's worker that kvpack replaces, since no public method shows a peer or a read."""

import inspect
import pkgutil
from typing import Any

from .._handoff.receiver import Receiver
from .._handoff.same_host import SameHostConversion
from .._handoff.sides import Refusal, Server, Side
from . import handshake, names
from .handshake import disguised
from .hash import Unhasher
from .notices import Notifier

# What a peer's handshake must tell if this server's does. Else a check would lapse in silence.
_TOLD = ("block_size", "blocks_per_id", "compatibility_hash")
_FAILED_READS = ("transfer_setup_failed", "transfer_failed", "transfer_exception")


def intercept_handshakes(nixl: object, receiver: Receiver, unhasher: Unhasher | None) -> None:
    worker, _ = names.Handshakes.of(nixl), names.SideChannel.of()
    stock, signature = worker._nixl_handshake, inspect.signature(worker._nixl_handshake)
    signature.bind_partial(host=0, port=0, expected_engine_id=0, remote_tp_size=0)

    def meet(host: str, port: int, expected_engine_id: str, remote_tp_size: int, **others: int) -> Side:
        context_ranks = others.get("remote_dcp_size", 1)
        peer = Side(f"{host}:{port}", expected_engine_id, "", remote_tp_size, context_ranks)
        payloads = handshake.ask(host, port, others.get("remote_pp_size", 1), remote_tp_size)
        try:
            ranks = [handshake.decode(each) for each in payloads]
            peer = handshake.with_kvpacks_fields(handshake.with_vllms_fields(peer, ranks[0]), ranks)
            if untold := [name for name in _TOLD if getattr(receiver.own, name) and not getattr(peer, name)]:
                raise KeyError(*untold)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it cannot read its handshake ({error!r})"
            raise Refusal(peer, "compatibility", cause, "run one release of vLLM on both") from None
        return unhasher.complete(peer) if unhasher and not peer.dtypes else peer

    def shake_hands(*args: Any, **kwargs: Any) -> object:
        call = signature.bind(*args, **kwargs).arguments
        return receiver.admit(
            call["expected_engine_id"], lambda: meet(**call), lambda: stock(*args, **kwargs)
        )

    worker._nixl_handshake = shake_hands


def disguise_peers(worker: names.Agents, receiver: Receiver) -> None:
    stock, own, converts = worker.add_remote_agent, receiver.own, receiver.converts
    worker.add_remote_agent = lambda agent, *a, **kw: stock(disguised(agent, own, converts), *a, **kw)


def quiet_refusals(worker: names.Failures, receiver: Receiver) -> None:
    """vLLM logs a traceback for a failed read, for a failed handshake, and for each request that waited."""
    stock = worker._log_failure

    def log_failure(*args: Any, **call: Any) -> None:
        error, is_read = call.get("error"), call.get("failure_type") in _FAILED_READS
        if is_read and receiver.explain_failure(call.get("req_id", ""), error or call.get("xfer_state")):
            return
        # After a failed read vLLM tells the peer to free the blocks, over the link that has just broken.
        if not (
            isinstance(error, Refusal) or (not is_read and call.get("dst_engine_id") in receiver.refused)
        ):
            stock(*args, **call)

    worker._log_failure = log_failure


def check_arrivals(nixl: object, own: Server) -> names.Arrivals:
    """Changes nothing, and shows that vLLM has all that conversion needs."""
    names.Agents.of(nixl), names.Transfer.of()
    if own.pairs_blocks:
        names.Reads.of(nixl), names.Remote.of()
    else:
        names.StepLoads.of(pkgutil.resolve_name(names.StepLoads.at)())
    if own.settings.pushes:
        names.Pushes.of(nixl), names.Remote.of()
    worker = names.Arrivals.of(nixl)
    names.Counts.of(worker.xfer_stats)
    return worker


def intercept_arrivals(worker: names.Arrivals, receiver: Receiver) -> None:
    clean_up = worker._cleanup_remote_engine

    def forget(engine_id: str, *args: Any, **kwargs: Any) -> None:
        receiver.forget(engine_id)
        clean_up(engine_id, *args, **kwargs)

    worker._cleanup_remote_engine = forget
    if receiver.own.layers:  # the conversion includes it
        worker.post_process_device_kv_on_receive = lambda *_, **__: None


def intercept_pushes(worker: names.Pushes, receiver: Receiver) -> None:
    """A handshake does not show which way the blocks will go."""
    stock = worker._xfer_blocks_for_req

    def push(req_id: str, meta: names.Transfer) -> None:
        if (conversion := receiver.peers.get(meta.remote.engine_id)) and not conversion.is_mutual():
            receiver.report.not_pushed(conversion.peer)
        else:
            stock(req_id, meta)

    worker._xfer_blocks_for_req = push


def note_blocks(step: names.StepLoads, receiver: Receiver) -> None:
    """For the loads whose reads kvpack does not see."""
    for request in step.reqs_to_recv.keys() & receiver.loads.keys():
        blocks = step.reqs_to_recv[request].local_block_ids
        receiver.loads[request].blocks = receiver.loads[request].blocks or [list(ids) for ids in blocks]


def intercept_reads(nixl: object, receiver: Receiver, notifier: Notifier | None) -> None:
    worker, arrivals = names.Reads.of(nixl), names.Arrivals.of(nixl)
    read_blocks = worker._read_blocks_for_req

    def read(request: str, transfer: names.Transfer) -> None:
        """vLLM calls this again after a handshake, and up to 0.33 would pair unlike blocks wrongly."""
        remote, load = transfer.remote, receiver.loads.get(request)
        conversion = receiver.peers.get(remote.engine_id)
        shared = notifier if isinstance(conversion, SameHostConversion) else None
        if not conversion or (shared and not shared.is_connected(remote.engine_id)):
            return worker._background_nixl_handshake(request, remote.engine_id, transfer)
        if not any(transfer.local_block_ids):  # it only tells the peer to free its blocks
            receiver.loads.pop(request, None)
            return (shared.end_read if shared else read_blocks)(request, transfer)
        if load and not load.blocks:
            load.blocks = [list(ids) for ids in transfer.local_block_ids]
            load.peer_blocks, load.peer_tokens = remote.block_ids, remote.num_tokens
        if (paired := receiver.pair(request, conversion)) and not shared:
            remote.block_ids, remote.num_tokens = paired
            return read_blocks(request, transfer)
        if paired and shared and load:
            load.peer_blocks, _ = paired
            if receiver.finish(request, has_arrived=True):
                return shared.end_read(request, transfer)
        arrivals.xfer_stats.record_failed_transfer()
        return worker._failed_recv_reqs.put(request)

    worker._read_blocks_for_req = read
