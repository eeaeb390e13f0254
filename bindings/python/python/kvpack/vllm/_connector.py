"""Makes the names of vLLM's NIXL connectors give thin subclasses, so that no configuration has to change.

vLLM also goes by those names for its own checks and defaults, which a connector with a new name would lose.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from . import _chunks, _host_buffer, _internals
from ._internals import logger
from ._layers import Layer, packed_layers
from ._peers import Gate, announce
from ._receiver import Receiver, obstacle

_NAMES = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")


def install(convert: bool) -> None:
    # Loaders, so that a server without NIXL never imports it.
    loaders = _internals.factory._registry
    for name in _NAMES:
        if getattr(loaders[name], "func", None) is not _load:
            loaders[name] = partial(_load, loaders[name], convert)


def _load(load_stock: Callable[[], type], convert: bool) -> type:
    return _subclass(load_stock(), convert)


@cache
def _subclass(stock: Any, convert: bool) -> type:
    class Connector(stock):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
            super().__init__(vllm_config, role, kv_cache_config)
            # For each request: the tokens to load, and all that it has.
            self._num_tokens: dict[str, tuple[int, int]] = {}
            self._announced: list[Layer] = []
            if self.connector_scheduler:
                _chunks.install(self.connector_scheduler)

        # In the scheduler, which alone knows how many tokens a transfer is for.

        def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
            super().update_state_after_alloc(request, blocks, num_external_tokens)
            if num_external_tokens:
                self._num_tokens[request.request_id] = num_external_tokens, request.num_tokens

        def build_connector_meta(self, scheduler_output: Any) -> Any:
            metadata = super().build_connector_meta(scheduler_output)
            metadata.kvpack_num_tokens, self._num_tokens = self._num_tokens, {}
            return metadata

        # In each worker.

        def register_kv_caches(self, kv_caches: Any) -> None:
            super().register_kv_caches(kv_caches)
            layers = packed_layers(self.connector_worker)
            self._announced = _host_buffer.install(self.connector_worker, convert) or layers
            _attach(self.connector_worker, layers, convert)

        def get_handshake_metadata(self) -> Any:
            # Each time, since vLLM may have encoded it afresh.
            if self.connector_worker.xfer_handshake_metadata:
                announce(self.connector_worker, self._announced)
            return super().get_handshake_metadata()

    # MultiConnector looks its children up by class name.
    Connector.__name__ = stock.__name__
    return Connector


def _attach(worker: Any, layers: list[Layer], convert: bool) -> None:
    """Replaces methods on the worker itself, since vLLM's connector offers no way to give it a subclass."""
    # A GPU that pushes shakes hands too, but with the server that is to read, which decides for itself.
    if not layers and worker._TRANSFER_MODE != "pull":
        return
    reason = layers and (obstacle(worker, layers) if convert else "KVPACK_VLLM is hook")
    if reason:
        logger.info("kvpack only refuses the peers that vLLM's connector would get wrong, since %s", reason)
    receiver = Receiver(worker, layers) if layers and not reason else None
    gate = Gate(worker, layers, converts=receiver is not None)

    def handshake(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(stock).bind(*args, **kwargs)
        bound.apply_defaults()
        call = SimpleNamespace(**bound.arguments)
        peer, layouts = gate.admit(call)
        if receiver:
            receiver.expect(call.expected_engine_id, peer, layouts)
        return stock(*args, **kwargs)

    worker._nixl_handshake = partial(handshake, worker._nixl_handshake)
    worker.add_remote_agent = partial(gate.add_agent, worker.add_remote_agent)
    if receiver:
        worker.add_remote_agent = partial(receiver.add_agent, worker.add_remote_agent)
        worker._cleanup_remote_engine = partial(receiver.forget, worker._cleanup_remote_engine)
        worker.start_load_kv = partial(receiver.start, worker.start_load_kv)
        worker._read_blocks_for_req = partial(receiver.read, worker._read_blocks_for_req)
        worker.get_transfer_results = partial(receiver.finish, worker.get_transfer_results)
        # The conversion includes both.
        worker.post_process_device_kv_on_receive = lambda *_, **__: None
        worker.post_process_device_kv_on_receive_heterogeneous_attn = lambda *_, **__: None
