"""The handshake: what this server announces, what it learns of a peer, and whether it takes its blocks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgspec
import torch
import zmq

from . import _internals
from ._internals import logger, vllm
from ._layers import CPU_BACKEND, LAYOUTS, Layer, element_type

# vLLM skips fields that it does not know, so a peer without kvpack is not disturbed.
_LAYERS_FIELD, _DTYPES_FIELD = "kvpack_layers", "kvpack_dtypes"
# A decoder without kvpack would pack such blocks again, but it refuses an order that is not its own.
_PACKED_MARK = ", packed by kvpack_send_layout for decoders that run kvpack"
_TIMEOUT_MS = 5000

_MODEL_DTYPES = ("torch.bfloat16", "torch.float16", "torch.float32")
_KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")

_SETTING = "kvpack_peer_layout"
_PLAIN_SETTING = "kvpack_plain_backends"
_DTYPE_SETTING = "kvpack_require_known_dtype"

# Those whose rows are a token's key and then its value. vLLM assumes that of all, but ROCM_ATTN and B12X
# have pages of the same size in other orders. CUSTOM is a plugin's backend, and taken on trust.
_PLAIN_BACKENDS = (
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("HPC_ATTN", "ROCM_AITER_UNIFIED_ATTN", "CUSTOM"),
)


class Refusal(RuntimeError):
    """A peer or a request whose blocks cannot be made right."""


@dataclass(frozen=True)
class Peer:
    address: str
    backend: str
    block_size: int
    # A peer may count in multiples of the blocks that its kernel and NIXL use.
    blocks_per_id: int = 1
    # Each packed layer's dtype and layout, from a peer that runs kvpack.
    announced: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The model's dtype and `--kv-cache-dtype`, where they were announced or could be worked out.
    dtypes: tuple[str, str] | None = None

    def refusal(self, reason: str) -> Refusal:
        return Refusal(f"kvpack refuses KV blocks from {self.address}: {reason}")


def _own_dtypes(worker: Any) -> tuple[str, str]:
    return str(worker.vllm_config.model_config.dtype), worker.vllm_config.cache_config.cache_dtype


def announce(worker: Any, layers: list[Layer]) -> None:
    """Adds this server's dtypes, and each packed layer's dtype and layout, to its handshake payload."""
    payload = worker.xfer_handshake_metadata
    fields = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    fields[_DTYPES_FIELD] = _own_dtypes(worker)
    fields[_LAYERS_FIELD] = {layer.name: (layer.dtype, layer.layout) for layer in layers}
    if layers and worker.use_host_buffer:
        fields["kv_cache_layout"] = worker.host_buffer_kv_cache_layout + _PACKED_MARK
    payload.agent_metadata_bytes = msgspec.msgpack.encode(fields)


def plain_backends(worker: Any) -> Sequence[str]:
    names = worker.kv_transfer_config.get_from_extra_config(_PLAIN_SETTING, _PLAIN_BACKENDS)
    if not isinstance(names, list | tuple):
        raise ValueError(f"{_PLAIN_SETTING} is {names!r}, and must be a list of names")
    return names


def _ask_peer(worker: Any, call: Any) -> Peer:
    """Fetches the payloads of the ranks that vLLM is about to, whose hash and extra fields it would drop."""
    tensor_ranks = worker.transfer_topo.handshake_target_ranks(call.remote_tp_size, call.remote_dcp_size)
    path, payloads = _internals.network_utils.make_zmq_path("tcp", call.host, call.port), []
    with _internals.nixl_utils.zmq_ctx(zmq.REQ, path) as socket:
        socket.setsockopt(zmq.RCVTIMEO, _TIMEOUT_MS)
        for rank in itertools.product(range(call.remote_pp_size), tensor_ranks):
            socket.send(msgspec.msgpack.encode((_internals.nixl_metadata.GET_META_MSG, *rank)))
            payloads.append(SimpleNamespace(**msgspec.msgpack.decode(socket.recv_multipart()[0])))

    agents = [SimpleNamespace(**msgspec.msgpack.decode(payload.agent_metadata_bytes)) for payload in payloads]
    agent, payload = agents[0], payloads[0]
    backend = agent.attn_backend_name
    dtypes = vars(agent).get(_DTYPES_FIELD) or _dtypes_behind(payload.compatibility_hash, backend, worker)
    peer = Peer(
        address=f"{call.host}:{call.port}",
        backend=backend,
        block_size=agent.block_size,
        blocks_per_id=agent.physical_blocks_per_logical_kv_block,
        dtypes=(dtypes[0], dtypes[1]) if dtypes else None,
    )
    for agent in agents:
        if agent.kv_cache_layout.endswith(_PACKED_MARK) and not vars(agent).get(_LAYERS_FIELD):
            raise peer.refusal("they are packed, but it does not say how")
        for name, (dtype, layout, *_) in vars(agent).get(_LAYERS_FIELD, {}).items():
            if peer.announced.setdefault(name, (dtype, layout)) != (dtype, layout):
                raise peer.refusal(f"its ranks differ in how they hold {name}")
    return peer


def _dtypes_behind(peer_hash: str, backend: str, worker: Any) -> tuple[str, str] | None:
    """Finds the dtypes with which this server would have the peer's compatibility hash.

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
        with mock.patch.object(vllm, "__version__", version):  # the hash takes it from nowhere else
            if hash_of(guess, backend, worker._TRANSFER_MODE) == peer_hash:
                return model_dtype, kv_cache_dtype
    return None


class _With:
    """An object as it would be with other values for some attributes."""

    def __init__(self, original: object, **attributes: object) -> None:
        self._original = original
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Gate:
    """Admits the peers whose blocks kvpack converts or, where it does not, that vLLM's code gets right."""

    def __init__(self, worker: Any, layers: list[Layer], converts: bool) -> None:
        self._worker, self._layers, self._converts = worker, layers, converts
        setting = worker.kv_transfer_config.get_from_extra_config
        self._plain_backends = plain_backends(worker)
        self._stated_layout = setting(_SETTING, None)
        if self._stated_layout not in (None, "refuse", *LAYOUTS):
            raise ValueError(f"{_SETTING} is {self._stated_layout!r}, and must be 'refuse' or in {LAYOUTS}")
        self._require_dtype = setting(_DTYPE_SETTING, False)
        if not isinstance(self._require_dtype, bool):
            raise ValueError(f"{_DTYPE_SETTING} is {self._require_dtype!r}, and must be true or false")
        self._has_packed_peer = False

    def add_agent(self, stock: Callable[..., Any], agent: Any, *args: Any, **kwargs: Any) -> Any:
        """Shows vLLM an admitted peer that sends packed blocks as the CPU server that it amounts to."""
        if agent.kv_cache_layout.endswith(_PACKED_MARK):
            agent.kv_cache_layout = agent.kv_cache_layout.removesuffix(_PACKED_MARK)
            agent.attn_backend_name = CPU_BACKEND
        return stock(agent, *args, **kwargs)

    def admit(self, call: Any) -> tuple[Peer, list[str]]:
        """The peer that vLLM is calling, and each layer's layout there. A refusal fails its requests."""
        peer = _ask_peer(self._worker, call)
        if self._layers and call.remote_dcp_size > 1:
            raise peer.refusal("its tokens are spread over ranks by decode context parallelism")
        if not (self._layers and peer.announced):  # which are compared layer by layer
            self._check_dtypes(peer)
        if self._layers:
            return peer, self._admit_to_convert(peer) if self._converts else self._admit_to_vllm(peer)
        if peer.announced or peer.backend == CPU_BACKEND != self._worker.backend_name:
            raise peer.refusal("they are packed for CPU attention, and this server reads plain rows")
        return peer, []

    def _admit_to_convert(self, peer: Peer) -> list[str]:
        block_size = self._worker.block_size
        if block_size % peer.block_size:
            raise peer.refusal(
                f"they hold {peer.block_size} tokens, and NIXL can only fill blocks of {block_size} with "
                "whole ones; make this server's --block-size a multiple of the peer's"
            )
        layouts = self._arriving_layouts(peer)
        for layout in layouts:
            if layout not in ("plain", *LAYOUTS):
                raise peer.refusal(f"kvpack does not know their layout, {layout}")
        return layouts

    def _admit_to_vllm(self, peer: Peer) -> list[str]:
        layouts = self._arriving_layouts(peer)
        plain = "plain" in layouts
        fault = self._fault_with_plain(peer) if plain else self._fault_with_packed(peer, layouts)
        if not fault and peer.blocks_per_id != self._worker._physical_blocks_per_logical_kv_block:
            fault = f"vLLM would misplace blocks that the peer counts in groups of {peer.blocks_per_id}"
        if fault:
            raise peer.refusal(f"{fault}, and kvpack cannot convert them here (see its line at startup)")
        self._has_packed_peer |= not plain
        return layouts

    def _fault_with_plain(self, peer: Peer) -> str | None:
        worker = self._worker
        if worker._TRANSFER_MODE != "pull" or worker.backend_name != CPU_BACKEND or worker._is_hma_required:
            return "vLLM would not pack them"
        if self._has_packed_peer:
            return "vLLM would from now on pack the blocks of its CPU peers a second time"
        caches = worker.device_kv_caches.values()
        if len({cache.data_ptr() for cache in caches}) < len(caches):
            return "vLLM would pack twice the layers that share a cache"
        if any(layer.cache.dtype == torch.uint8 for layer in self._layers):
            return "vLLM cannot pack fp8"
        if peer.block_size != worker.block_size and worker.vllm_config.cache_config.enable_prefix_caching:
            return f"vLLM may misplace blocks of {peer.block_size} tokens after a prefix-cache hit"
        return None

    def _fault_with_packed(self, peer: Peer, layouts: list[str]) -> str | None:
        if self._worker.enable_heterogeneous_attn_post_process:
            return "vLLM has met a GPU peer and would pack them a second time"
        if peer.block_size != self._worker.block_size:
            return f"they hold {peer.block_size} tokens, not {self._worker.block_size}"
        for layer, layout in zip(self._layers, layouts, strict=True):
            if layout != layer.layout:
                return f"their layout is {layout}, not {layer.layout}"
        return None

    def _arriving_layouts(self, peer: Peer) -> list[str]:
        """The peer's layout for each layer. Refuses a peer whose layout is unknown."""
        if peer.announced:
            return [self._announced_layout(peer, layer) for layer in self._layers]
        if peer.backend not in (CPU_BACKEND, self._worker.backend_name):
            if peer.backend not in self._plain_backends:
                raise peer.refusal(f"its backend {peer.backend} is not in {_PLAIN_SETTING}")
            return ["plain"] * len(self._layers)
        if peer.backend != CPU_BACKEND and self._stated_layout is None:
            # A hybrid model may name its Mamba backend, which is the same on a GPU.
            raise peer.refusal(f"its backend {peer.backend} does not show that it is a CPU; set {_SETTING}")
        return self._unannounced_layouts(peer)

    def _announced_layout(self, peer: Peer, layer: Layer) -> str:
        if layer.name not in peer.announced:
            raise peer.refusal(f"it has no packed layer {layer.name}")
        dtype, layout = peer.announced[layer.name]
        if dtype != layer.dtype:
            raise peer.refusal(f"they hold {dtype}, not {layer.dtype}")
        return layout

    def _check_dtypes(self, peer: Peer) -> None:
        if peer.dtypes is None:
            doubt = "its dtype is unknown, since it has no kvpack and its vLLM version or model differs"
            if self._require_dtype:
                raise peer.refusal(doubt)
            logger.warning("kvpack takes blocks from %s on trust: %s", peer.address, doubt)
            return
        own = _own_dtypes(self._worker)
        if element_type(*peer.dtypes) != element_type(*own):
            raise peer.refusal(f"they hold {element_type(*peer.dtypes)}, not {element_type(*own)}")
        if peer.backend == CPU_BACKEND and peer.dtypes[0] != own[0]:
            raise peer.refusal(f"their layout follows its model's dtype, {peer.dtypes[0]}, not {own[0]}")

    def _unannounced_layouts(self, peer: Peer) -> list[str]:
        """For a CPU peer without kvpack. Only bf16 with heads in multiples of 32 differs between CPUs."""
        bf16 = self._worker.vllm_config.model_config.dtype == torch.bfloat16
        in_doubt = {layer for layer in self._layers if bf16 and layer.cache.shape[3] // 2 % 32 == 0}
        if in_doubt and self._stated_layout == "refuse":
            raise peer.refusal(
                f"it does not run kvpack, so its layout is unknown, and {_SETTING} is 'refuse'"
            )
        if in_doubt and self._stated_layout is None:
            logger.warning(
                "%s does not run kvpack, so kvpack assumes that its CPU has this one's layout. If only one "
                "of them has AMX, answers will be wrong: install kvpack there, or set %s.",
                peer.address,
                _SETTING,
            )
        stated = self._stated_layout
        return [stated if stated and layer in in_doubt else layer.layout for layer in self._layers]
