"""Decides at the handshake whether this server takes a peer's blocks, and in which form they will arrive."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import kvpack

from ._handshake import Peer, Refusal
from ._internals import current_platform
from ._layers import CPU_BACKEND, LAYOUTS, Layer, element_type, layer_backends, own_dtypes, state_forms
from ._settings import Settings

_GPU_LAYOUTS = ("plain", "rocm")
_OWN_ORDER = {"ROCM_ATTN", "B12X"}
_INSTALL = "install this release of kvpack on it"


class Form(NamedTuple):
    dtype: str
    layout: str


@dataclass
class Admission:
    peer: Peer
    arriving: dict[Layer, Form] = field(default_factory=dict)
    # For the log.
    route: str = "as they are"
    # What was taken on trust, by reason.
    doubts: dict[str, str] = field(default_factory=dict)


class Gate:
    """Admits the peers whose blocks kvpack converts or, where it does not, that vLLM's code gets right."""

    def __init__(self, worker: Any, layers: list[Layer], converts: bool, is_strict: bool) -> None:
        self._worker, self._layers, self._converts, self._is_strict = worker, layers, converts, is_strict
        self._settings, self._dtypes = Settings(worker), own_dtypes(worker)
        self._backends, self._states = layer_backends(worker), state_forms(worker)
        self._state_backends = {self._backends[name] for name in self._states}
        self._has_packed_peer = False

    def admit(self, peer: Peer) -> Admission:
        """A refusal fails the peer's requests."""
        admission = Admission(peer)
        if self._worker.enforce_compat_hash and peer.compatibility_hash != self._worker.compat_hash:
            cause = "its backend, dtype, model or vLLM is not this server's, which vLLM's own check forbids"
            remedy = 'put "enforce_handshake_compat": false in this server\'s kv_connector_extra_config'
            raise Refusal(peer, "compatibility", cause, remedy)
        if self._layers and peer.context_ranks > 1:
            cause = "its tokens are spread over ranks"
            raise Refusal(peer, "parallelism", cause, "run it without decode context parallelism")

        if self._layers:
            admission.arriving = {layer: self._form(admission, layer) for layer in self._layers}
        else:
            self._check_plain(admission)
            self._check_dtype(peer, self._dtype(admission), element_type(*self._dtypes))
        if self._states:
            self._check_states(admission)
        if self._layers and not self._converts:
            self._check_for_vllm(admission)
        return admission

    def _trust(
        self, admission: Admission, reason: str, doubt: str, remedy: str, refuse: bool = False
    ) -> None:
        if refuse or self._is_strict:
            raise Refusal(admission.peer, reason, doubt, remedy)
        admission.doubts[reason] = f"{doubt}. To be sure, {remedy}."

    # Each packed layer

    def _form(self, admission: Admission, layer: Layer) -> Form:
        peer = admission.peer
        if peer.packed and layer.name not in peer.packed:
            raise Refusal(peer, "layout", f"it has no packed layer {layer.name}", "serve one model on both")
        dtype = peer.packed[layer.name][0] if peer.packed else self._dtype(admission)
        self._check_dtype(peer, dtype, layer.dtype)
        layout = peer.packed[layer.name][1] if peer.packed else self._layout(admission, layer, dtype)
        if self._converts and layout not in (*_GPU_LAYOUTS, *LAYOUTS):
            raise Refusal(peer, "layout", f"kvpack does not know their layout, {layout}", "upgrade kvpack")
        return Form(dtype, layout)

    def _dtype(self, admission: Admission) -> str:
        if admission.peer.dtypes is None:
            doubt = "its dtype is unknown, since it has no kvpack and its vLLM version or model differs"
            self._trust(admission, "dtype", doubt, _INSTALL, refuse=self._settings.require_known_dtype)
        return element_type(*admission.peer.dtypes or self._dtypes)

    def _check_dtype(self, peer: Peer, dtype: str, own: str) -> None:
        can_round = self._converts and {dtype, own} == {"float16", "bfloat16"}
        if dtype != own and not (can_round and self._settings.convert_dtype):
            remedy = "give both the same --dtype and --kv-cache-dtype"
            remedy += ", or set kvpack_convert_dtype" if can_round else ""
            raise Refusal(peer, "dtype", f"they hold {dtype}, not {own}", remedy)

    def _layout(self, admission: Admission, layer: Layer, dtype: str) -> str:
        """Of a layer that the peer does not announce as packed."""
        peer, settings = admission.peer, self._settings
        backend = peer.backends.get(layer.name, peer.backend)
        if backend == CPU_BACKEND or (peer.is_cpu_build and backend in self._state_backends):
            return self._cpu_layout(admission, layer, dtype)
        if dtype.startswith("float8") and backend in ("ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN"):
            doubt = "ROCm has two kinds of fp8 under one name"
            self._trust(admission, "dtype", doubt, "use a 16-bit cache", refuse=backend == "ROCM_ATTN")
        if backend == "ROCM_ATTN":
            if peer.tensor_ranks != self._worker.world_size:
                cause = "NIXL cannot divide the pages of ROCM_ATTN by head"
                raise Refusal(peer, "parallelism", cause, "give both the same --tensor-parallel-size")
            return "rocm"
        if backend not in settings.plain_backends:
            self._check_backend_is_telling(peer, backend)
            doubt = f"its backend {backend} is not in kvpack_plain_backends"
            remedy = "list it there if its rows are a token's key and then its value, or use another"
            self._trust(admission, "backend", doubt, remedy, refuse=backend not in settings.trusted_backends)
        return "plain"

    def _cpu_layout(self, admission: Admission, layer: Layer, dtype: str) -> str:
        """For a CPU peer without kvpack. Only bf16 with heads in multiples of 32 differs between CPUs."""
        peer, stated, dim = admission.peer, self._settings.peer_layout, layer.cache.shape[3] // 2
        model_dtype = (peer.dtypes or self._dtypes)[0]
        if dtype == layer.dtype and model_dtype != self._dtypes[0]:
            cause = f"their layout follows its model's dtype, {model_dtype}, not {self._dtypes[0]}"
            raise Refusal(peer, "dtype", cause, _INSTALL)
        if model_dtype == "torch.bfloat16" and dim % 32 == 0:
            if stated not in (None, "refuse"):
                return str(stated)
            doubt = "it does not run kvpack, so its layout is unknown, and differs if only one side has AMX"
            remedy = f"{_INSTALL}, or state its layout in kvpack_peer_layout"
            self._trust(admission, "layout", doubt, remedy, refuse=stated == "refuse")
        if dtype == layer.dtype:
            return layer.layout
        return kvpack.vllm_layout(dtype, block_size=peer.block_size, key_dim=dim)

    # The whole cache

    def _check_backend_is_telling(self, peer: Peer, backend: str) -> None:
        if backend in self._state_backends:
            cause = f"it names only the backend of its recurrent layers, {backend}, which any device may run"
            raise Refusal(peer, "backend", cause, _INSTALL)

    def _check_plain(self, admission: Admission) -> None:
        """For a server that reads no packed layer."""
        peer, plain = admission.peer, self._settings.plain_backends
        if peer.packed or peer.backend == CPU_BACKEND != self._worker.backend_name:
            cause = "they are packed for CPU attention, and this server reads plain rows"
            raise Refusal(peer, "layout", cause, "route its requests to a CPU server")
        if self._worker.use_mla or len(self._states) == len(self._backends):
            return
        if not (peer.runs_kvpack or peer.sends_from_gpu_memory or peer.backend in plain):
            self._check_backend_is_telling(peer, peer.backend)
        pairs = {(peer.backends[name], own) for name, own in self._backends.items() if name in peer.backends}
        for theirs, own in pairs or [(peer.backend, self._worker.backend_name)]:
            if theirs != own and (others := {theirs, own} - set(plain)):
                doubt = f"its backend {theirs} is not known to order a page as {own} does"
                remedy = "give both the same --attention-backend, or list both in kvpack_plain_backends"
                self._trust(admission, "backend", doubt, remedy, refuse=bool(others & _OWN_ORDER))

    def _check_states(self, admission: Admission) -> None:
        """Recurrent state is not converted, so both sides must hold it alike."""
        peer, worker = admission.peer, self._worker
        remedy = "give both the same --mamba-cache-dtype, --mamba-ssm-cache-dtype and --speculative-config"
        if peer.states:
            for name, own in self._states.items():
                if (form := peer.states.get(name)) != own:
                    remedy += ", and for GDN the same kind of device"
                    raise Refusal(peer, "state", f"its recurrent state is {form}, not {own}", remedy)
            return
        # Ranks may repeat part of the convolution's, so that is compared only between equal numbers.
        parts = (0, 1) if peer.tensor_ranks == worker.world_size else (1,)
        own_bytes = worker._mamba_ssm_size
        if any(peer.state_bytes[i] * peer.tensor_ranks != own_bytes[i] * worker.world_size for i in parts):
            raise Refusal(peer, "state", "its recurrent state has another size", remedy)
        layouts = [form.layout for form in admission.arriving.values()]
        is_gpu = peer.sends_from_gpu_memory or any(layout in _GPU_LAYOUTS for layout in layouts)
        doubt = "it does not say how it holds its recurrent state"
        self._trust(admission, "state", doubt, _INSTALL, refuse=is_gpu and current_platform.is_cpu())

    # Where vLLM's own post-processing runs

    def _check_for_vllm(self, admission: Admission) -> None:
        peer = admission.peer
        plain = all(form.layout == "plain" for form in admission.arriving.values())
        fault = self._fault_with_plain(peer) if plain else self._fault_with_packed(admission)
        if not fault and peer.blocks_per_id != self._worker._physical_blocks_per_logical_kv_block:
            fault = f"vLLM would misplace blocks that the peer counts in groups of {peer.blocks_per_id}"
        if fault:
            remedy = "let kvpack convert them: its lines at startup say why it does not"
            raise Refusal(peer, "unconverted", fault, remedy)
        self._has_packed_peer |= not plain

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

    def _fault_with_packed(self, admission: Admission) -> str | None:
        if self._worker.enable_heterogeneous_attn_post_process:
            return "vLLM has met a GPU peer and would pack them a second time"
        if admission.peer.block_size != self._worker.block_size:
            return f"they hold {admission.peer.block_size} tokens, not {self._worker.block_size}"
        for layer, form in admission.arriving.items():
            if form.layout != layer.layout:
                return f"their layout is {form.layout}, not {layer.layout}"
        return None
