"""Puts the gate, the receiver and the host buffer's copy into vLLM's NIXL worker.

They replace methods on the worker itself, since vLLM's connector offers no way to give it a subclass.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import zmq

from . import _handshake, _host_buffer
from ._gate import Gate
from ._groups import obstacle
from ._handshake import Refusal
from ._internals import logger
from ._layers import Layer, packed_layers
from ._receiver import Receiver
from ._report import Report
from ._settings import BadSetting


@contextlib.contextmanager
def tolerating_change(mode: str) -> Iterator[None]:
    """An untested release of vLLM may differ in anything, and must then serve as it would without kvpack."""
    try:
        yield
    except Exception as error:
        if mode != "untested" or isinstance(error, BadSetting | Refusal | zmq.ZMQError):
            raise
        logger.warning(
            "kvpack cannot read this vLLM's handshake (%r), so it takes every peer on trust. Feed this "
            "server from one kind of prefill server only, with the same dtype and block size.",
            error,
        )


def attach(worker: Any, mode: str) -> dict[str, Any]:
    """Gives what this server announces to its peers."""
    layers = packed_layers(worker)
    reason = {"hook": "KVPACK_VLLM is hook", "untested": "this vLLM is untested"}.get(mode)
    sent = _host_buffer.install(worker, reason) or layers
    announcement = _handshake.announcement(worker, sent)
    report = Report(worker, counts=mode != "untested")
    report.info(mode, sent)
    # A GPU that pushes shakes hands too, but with the server that is to read, which decides for itself.
    if layers or worker._TRANSFER_MODE == "pull":
        _guard(worker, layers, mode, reason or obstacle(worker, layers), report)
    return announcement


def _guard(worker: Any, layers: list[Layer], mode: str, reason: str | None, report: Report) -> None:
    if layers and reason:
        if mode == "strict":
            raise RuntimeError(f"KVPACK_VLLM is strict, but kvpack cannot convert blocks here: {reason}")
        logger.info("kvpack only refuses the peers that vLLM's connector would get wrong, since %s", reason)
    receiver = Receiver(worker, layers, report) if layers and not reason else None
    gate = Gate(worker, layers, converts=receiver is not None, is_strict=mode == "strict")

    def handshake(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        admission = None
        with tolerating_change(mode):
            bound = inspect.signature(stock).bind(*args, **kwargs)
            bound.apply_defaults()
            call = SimpleNamespace(**bound.arguments)
            admission = gate.admit(_handshake.ask(worker, call))
            if receiver:
                receiver.expect(call.expected_engine_id, admission)
        agents = stock(*args, **kwargs)
        if admission:
            report.admission(admission.peer, admission.route, admission.doubts)
        return agents

    worker._nixl_handshake = partial(handshake, worker._nixl_handshake)
    worker.add_remote_agent = partial(_handshake.without_mark, worker.add_remote_agent)
    worker._log_failure = partial(report.failure, worker._log_failure)
    if receiver:
        worker.add_remote_agent = partial(receiver.add_agent, worker.add_remote_agent)
        worker._cleanup_remote_engine = partial(receiver.forget, worker._cleanup_remote_engine)
        worker.start_load_kv = partial(receiver.start, worker.start_load_kv)
        worker._read_blocks_for_req = partial(receiver.read, worker._read_blocks_for_req)
        worker.get_transfer_results = partial(receiver.finish, worker.get_transfer_results)
        worker.post_process_device_kv_on_receive = lambda *_, **__: None  # the conversion includes it
