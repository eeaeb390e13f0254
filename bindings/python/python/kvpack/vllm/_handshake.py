"""What this server adds to vLLM's handshake, and what it learns from a peer's."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgspec
import zmq

from . import _internals
from ._internals import vllm
from ._layers import CPU_BACKEND, Layer, layer_backends, own_dtypes, state_forms

# vLLM skips fields that it does not know, so a peer without kvpack is not disturbed.
_DTYPES, _LAYERS, _BACKENDS, _STATES = "kvpack_dtypes", "kvpack_layers", "kvpack_backends", "kvpack_states"
# A decoder without kvpack would pack such blocks again, but it refuses an order that is not its own.
_PACKED_MARK = ", packed by kvpack_send_layout for decoders that run kvpack"
_TIMEOUT_MS = 5000

_MODEL_DTYPES = ("torch.bfloat16", "torch.float16", "torch.float32")
_KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")


class Refusal(RuntimeError):
    """A peer or a request whose blocks cannot be made right. `reason` is a label for the metrics."""

    def __init__(self, peer: "Peer", reason: str, cause: str, remedy: str) -> None:
        super().__init__(f"kvpack refuses KV blocks from {peer.address}: {cause}. To fix it, {remedy}.")
        self.peer, self.reason = peer, reason


@dataclass(frozen=True)
class Peer:
    address: str
    engine_id: str
    compatibility_hash: str
    tensor_ranks: int
    context_ranks: int
    # Its first layer's. For a Mamba hybrid that may be the same on a GPU and on a CPU.
    backend: str
    sends_from_gpu_memory: bool
    block_size: int
    # A peer may count in multiples of the blocks that its kernel and NIXL use.
    blocks_per_id: int
    # Of one layer's convolution and recurrent state, on one rank.
    state_bytes: tuple[int, int]
    # The model's dtype and `--kv-cache-dtype`, where they were announced or could be worked out.
    dtypes: tuple[str, str] | None
    is_cpu_build: bool  # False if unknown
    runs_kvpack: bool
    # By layer, from a peer that runs kvpack. Its first release announces only the packed layers.
    packed: dict[str, tuple[str, str]]  # dtype and layout
    backends: dict[str, str]
    states: dict[str, str]


def announcement(worker: Any, packed: list[Layer]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        _DTYPES: own_dtypes(worker),
        _LAYERS: {layer.name: (layer.dtype, layer.layout) for layer in packed},
        _BACKENDS: layer_backends(worker),
        _STATES: state_forms(worker),
    }
    if packed and worker.use_host_buffer:
        fields["kv_cache_layout"] = worker.host_buffer_kv_cache_layout + _PACKED_MARK
    return fields


def announce(payload: Any, fields: dict[str, Any]) -> None:
    agent = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    payload.agent_metadata_bytes = msgspec.msgpack.encode(agent | fields)


def without_mark(stock: Callable[..., Any], agent: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows vLLM an admitted peer that sends packed blocks as the CPU server that it amounts to."""
    if getattr(agent, "kv_cache_layout", "").endswith(_PACKED_MARK):
        agent.kv_cache_layout = agent.kv_cache_layout.removesuffix(_PACKED_MARK)
        agent.attn_backend_name = CPU_BACKEND
    return stock(agent, *args, **kwargs)


def ask(worker: Any, call: Any) -> Peer:
    """Fetches the payloads of the ranks that vLLM is about to, whose hash and extra fields it would drop."""
    context_ranks = getattr(call, "remote_dcp_size", 1)  # which older releases lack
    sizes = [call.remote_tp_size, context_ranks] if context_ranks > 1 else [call.remote_tp_size]
    tensor_ranks = worker.transfer_topo.handshake_target_ranks(*sizes)
    path, payloads = _internals.network_utils.make_zmq_path("tcp", call.host, call.port), []
    with _internals.nixl_utils.zmq_ctx(zmq.REQ, path) as socket:
        socket.setsockopt(zmq.RCVTIMEO, _TIMEOUT_MS)
        for rank in itertools.product(range(call.remote_pp_size), tensor_ranks):
            socket.send(msgspec.msgpack.encode((_internals.nixl_metadata.GET_META_MSG, *rank)))
            payloads.append(SimpleNamespace(**msgspec.msgpack.decode(socket.recv_multipart()[0])))

    agents = [SimpleNamespace(**msgspec.msgpack.decode(payload.agent_metadata_bytes)) for payload in payloads]
    agent, payload = agents[0], payloads[0]
    backend = agent.attn_backend_name
    version, dtypes = "", vars(agent).get(_DTYPES)
    if not dtypes:
        version, dtypes = _behind(payload.compatibility_hash, backend, worker)
    peer = Peer(
        address=f"{call.host}:{call.port}",
        engine_id=agent.engine_id,
        compatibility_hash=payload.compatibility_hash,
        tensor_ranks=call.remote_tp_size,
        context_ranks=context_ranks,
        backend=backend,
        sends_from_gpu_memory="VRAM" in (getattr(agent, "region_mem_types", None) or ()),
        block_size=agent.block_size,
        blocks_per_id=agent.physical_blocks_per_logical_kv_block,
        state_bytes=tuple(agent.ssm_sizes),
        dtypes=(dtypes[0], dtypes[1]) if dtypes else None,
        is_cpu_build=version.endswith("+cpu"),
        runs_kvpack=_DTYPES in vars(agent),
        packed={},
        backends={},
        states={},
    )
    for agent in agents:
        packed = {name: (form[0], form[1]) for name, form in vars(agent).get(_LAYERS, {}).items()}
        if agent.kv_cache_layout.endswith(_PACKED_MARK) and not packed:
            raise Refusal(peer, "layout", "they are packed, but it does not say how", "restart it")
        _merge(peer, peer.packed, packed)
        _merge(peer, peer.backends, vars(agent).get(_BACKENDS, {}))
        _merge(peer, peer.states, vars(agent).get(_STATES, {}))
    return peer


def _merge(peer: Peer, known: dict[str, Any], of_rank: dict[str, Any]) -> None:
    for name, value in of_rank.items():
        if known.setdefault(name, value) != value:
            raise Refusal(
                peer, "layout", f"its ranks differ in how they hold {name}", "run them on like hosts"
            )


def _behind(peer_hash: str, backend: str, worker: Any) -> tuple[str, tuple[str, str] | None]:
    """Finds the version and dtypes with which this server would have the peer's compatibility hash.

    A GPU peer needs vLLM's check of that hash turned off, and nothing else tells fp16 from bf16.
    """
    vllm_config, hash_of = worker.vllm_config, _internals.nixl_metadata.compute_nixl_compatibility_hash
    # A CPU build's version has a suffix, such as `+cpu`, that the GPU build on PyPI lacks.
    versions = {vllm.__version__, vllm.__version__.partition("+")[0]}
    guesses = itertools.product(versions, (False, True), _MODEL_DTYPES, _KV_CACHE_DTYPES)
    for version, uniform, model_dtype, kv_cache_dtype in guesses:
        guess = _With(
            vllm_config,
            model_config=_With(vllm_config.model_config, dtype=model_dtype),
            cache_config=_With(vllm_config.cache_config, cache_dtype=kv_cache_dtype),
            scheduler_config=_With(vllm_config.scheduler_config, disable_hybrid_kv_cache_manager=uniform),
        )
        # The hash takes the version from nowhere else. In an untested release it may have other parameters.
        with mock.patch.object(vllm, "__version__", version), contextlib.suppress(TypeError):
            if hash_of(guess, backend, worker._TRANSFER_MODE) == peer_hash:
                return version, (model_dtype, kv_cache_dtype)
    return "", None


class _With:
    """An object as it would be with other values for some attributes."""

    def __init__(self, original: object, **attributes: object) -> None:
        self._original = original
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
