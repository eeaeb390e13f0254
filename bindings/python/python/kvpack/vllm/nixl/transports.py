"""The methods of NIXL's worker that kvpack replaces, since no public one shows a peer or a transfer."""

import inspect
import threading
import time
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import PUSH_REG_NOTIF_PREFIX

from .. import compat, handshake
from ..compat import replace_method
from ..formats import Refusal
from .conversion import Conversion, SameHostConversion
from .receiver import Receiver

_FAILED_READS = ("transfer_setup_failed", "transfer_failed", "transfer_exception")


def check_peers(nixl: Any, receiver: Receiver) -> None:
    """kvpack's check takes the place of vLLM's."""
    own, nixl.enforce_compat_hash = receiver.own, False
    # A handshake does not show which way a push will go, and it is for the receiver to refuse one.
    may_push = own.pushes and nixl.kv_transfer_config.is_kv_producer

    def shake_hands(stock: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs).arguments
        host, port, engine_id = call["host"], call["port"], call["expected_engine_id"]
        stages, gpu_hash = call.get("remote_pp_size", 1), None if own.is_cpu else nixl.compat_hash
        try:
            peer = handshake.meet(host, port, stages, call["remote_tp_size"], gpu_hash)
            outcome = receiver.peers[engine_id] = receiver.prepare(peer) if peer else None
            if isinstance(outcome, Refusal) and not may_push:
                raise outcome
            return stock(*args, **kwargs)
        except Exception as error:
            outcome = receiver.peers.pop(engine_id, None)
            if isinstance(refusal := outcome if isinstance(outcome, Refusal) else error, Refusal):
                receiver.report.refusal(host, port, engine_id, refusal, is_request=False)
                raise refusal from None
            raise

    def add_agent(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM sees an admitted peer in such a way that it does nothing to the blocks that kvpack will do."""
        if isinstance(conversion := receiver.peers.get(agent.engine_id), SameHostConversion):
            return nixl.nixl_wrapper.add_remote_agent(agent.agent_metadata)  # only for heartbeats
        agent.kv_cache_layout = agent.kv_cache_layout.removesuffix(handshake.MARK)
        if own.is_cpu:
            agent.attn_backend_name = nixl.backend_name
        if own.pairs_blocks and not own.states:  # `Pairing` has expanded the peer's ids
            compat.count_blocks_singly(agent)
        try:
            return stock(agent, *args, **kwargs)
        except AssertionError as error:  # up to 0.35, for some peers with more ranks
            if not (isinstance(conversion, Conversion) and conversion.peer.tensor_ranks > own.tensor_ranks):
                raise
            cause = f"this vLLM cannot join its {conversion.peer.tensor_ranks} ranks ({error!r})"
            remedy = "give both the same --block-size, and it no more ranks than the model has KV heads"
            raise Refusal("parallelism", cause, remedy) from None

    def forget(stock: Any, engine_id: str, *args: Any, **kwargs: Any) -> None:
        receiver.peers.pop(engine_id, None)
        stock(engine_id, *args, **kwargs)

    def log_failure(stock: Any, *args: Any, **call: Any) -> None:
        """vLLM logs a traceback for a failed read or handshake, and for each request that waited for one."""
        load, error = receiver.loads.get(call.get("req_id", "")), call.get("error") or call.get("xfer_state")
        if load and isinstance(error, Refusal):
            load.refusal = error
        elif load and call.get("failure_type") in _FAILED_READS:
            receiver.explain_failure(load, error)
        if not (isinstance(error, Refusal) or (load and load.refusal)):
            stock(*args, **call)

    def copy_to_the_device(stock: Any, request: str, transfer: Any) -> None:
        conversion = receiver.loads[request].conversion if request in receiver.loads else None
        if not (conversion and conversion.converts):  # which takes the copy's place
            stock(request, transfer)

    replace_method(nixl, "_nixl_handshake", shake_hands)
    replace_method(nixl, "add_remote_agent", add_agent)
    replace_method(nixl, "_cleanup_remote_engine", forget)
    replace_method(nixl, "_log_failure", log_failure)
    replace_method(nixl, "sync_recved_kv_to_device", copy_to_the_device)
    if own.is_cpu:  # the conversion includes it
        nixl.post_process_device_kv_on_receive = lambda *_, **__: None


class Pull:
    """Through NIXL, or from shared memory."""

    def __init__(self, nixl: Any, receiver: Receiver) -> None:
        self._nixl, self._receiver, self._in_shared_memory = nixl, receiver, set[str]()
        replace_method(nixl, "_read_blocks_for_req", self._read)

    def _read(self, stock: Any, request: str, transfer: Any) -> Any:
        """vLLM calls this again after a handshake."""
        nixl, receiver, remote = self._nixl, self._receiver, transfer.remote
        known = receiver.peers.get(remote.engine_id) if remote.engine_id in nixl._remote_agents else None
        if isinstance(known, SameHostConversion) and known.let_go_if_ended():
            nixl._cleanup_remote_engine(remote.engine_id, log_eviction=False)  # another may now have its id
        if remote.engine_id not in nixl._remote_agents:
            return nixl._background_nixl_handshake(request, remote.engine_id, transfer)
        if request not in receiver.loads:  # it only tells a GPU that is left to vLLM to free its blocks
            return None if receiver.peers[remote.engine_id] else stock(request, transfer)
        load = receiver.start(request)
        is_shared = isinstance(load.conversion, SameHostConversion)
        if receiver.own.pairs_blocks and not (load.refusal or is_shared):
            with receiver.failing_alone(load):  # up to 0.33 vLLM would pair unlike blocks wrongly
                remote.block_ids, remote.num_tokens = load.conversion.pairing.peer_blocks(load)
        if load.refusal:
            _fail(nixl, request)
        elif is_shared:
            del nixl._recving_metadata[request]
            self._in_shared_memory.add(request)
        else:
            stock(request, transfer)

    def step(self) -> set[str]:
        """Gives the loads that have arrived without vLLM's knowledge."""
        arrived, self._in_shared_memory = self._in_shared_memory, set()
        return arrived


class Push:
    """vLLM would push the oldest prefill with a request's name. A decoder with kvpack asks for its own."""

    def __init__(self, nixl: Any, receiver: Receiver) -> None:
        self._nixl, self._receiver, self._lock = nixl, receiver, threading.Lock()
        self._asked: dict[tuple[str, str], dict[str, Any] | None] = {}  # by both requests; None once pushed
        replace_method(nixl, "_do_send_reg_notif", self._ask)
        replace_method(nixl, "_handle_push_reg_notif", self._hear)

    def _ask(self, stock: Any, request: str, registration: dict[str, Any]) -> None:
        if request not in self._receiver.loads or (load := self._receiver.start(request)).refusal:
            _fail(self._nixl, request)
        else:
            stock(request, registration | ({"kvpack": load.promise.fields} if load.promise else {}))

    def _hear(self, stock: Any, notice: bytes) -> Any:
        registration = msgspec.msgpack.decode(notice.removeprefix(PUSH_REG_NOTIF_PREFIX))
        if "kvpack" not in registration:
            return stock(notice)
        requests = registration["kvpack"]["remote_request_id"], registration["request_id"]
        self._asked.setdefault(requests, registration)  # each rank asks, but a second push would undo packing
        return self.step()

    def step(self) -> set[str]:
        with self._lock:
            for (request, reader), each in self._asked.copy().items():  # some came before their lease
                if request not in self._nixl._reqs_to_process:
                    del self._asked[request, reader]
                elif each and time.perf_counter() < self._nixl._reqs_to_send.get(request, 0):
                    self._asked[request, reader] = None
                    self._nixl._deferred_push_inbox.put((request, each["kvpack"]["remote_block_ids"], each))
                    self._nixl._push_writer_wake.set()
        return set()


def _fail(nixl: Any, request: str) -> None:
    nixl.xfer_stats.record_failed_transfer()
    nixl._failed_recv_reqs.put(request)
