"""Decides at the handshake whether this server takes a peer's blocks, and in which form they will arrive."""

from typing import Any

import kvpack
from kvpack._native import _vllm_reads_alike_everywhere

from .settings import PACKED
from .sides import CPU_BACKEND, CPU_ORDER, KNOWN_GDN_ORDER, Form, Refusal, Server, Side, element_type

_GPU_LAYOUTS = ("plain", "rocm")
_OWN_ORDER = {"ROCM_ATTN", "B12X"}
_INSTALL = f"install kvpack {kvpack.__version__} or later on it"
LET_CONVERT = "let kvpack convert them: its lines at startup say why it does not"
_SAME_RANKS = "give both the same --tensor-parallel-size"
_SAME_STATE = "give both the same --mamba-cache-dtype, --mamba-ssm-cache-dtype and --speculative-config"


def is_transposed(side: Side, layer: str) -> bool:
    """Against a GPU's state. For an fp16 GDN model a CPU runs the GPU's kernels, through Triton."""
    state, (model_dtype, _) = side.states[layer], side.dtypes or ("", "")
    return state.endswith(CPU_ORDER) and not (state.startswith("GDN_ATTN") and model_dtype == "torch.float16")


def obstacle(own: Server) -> str | None:
    """Why kvpack cannot convert for this server, if it cannot."""
    if own.settings.mode == "hook":
        return "KVPACK_VLLM is hook"
    if not (own.groups and own.block_size and own.blocks_per_id):
        return "it cannot tell how blocks are counted"
    for group in own.groups:
        if others := set(group.layers).difference(own.forms if group.is_by_token else own.states):
            return f"the cache of {min(others)} is of a kind that kvpack does not know"
    if own.blocks_per_id != {1}:
        return "the scheduler's block size is not the kernel's"
    if any(form.layout not in PACKED for form in own.layers.values()):
        return "vLLM reads a layout that kvpack does not know"
    return None


class Admission:
    """Making one raises `Refusal` unless the peer's blocks are of a form that can be made right."""

    def __init__(self, own: Server, peer: Side, converts: bool) -> None:
        self.peer, self._own, self._settings = peer, own, own.settings
        is_packed = bool(peer.layers) or peer.backend == CPU_BACKEND
        # A server that reads plain rows converts only for a peer that does not hold them.
        self._converts = converts and (bool(own.layers) or is_packed)
        self._state_backends = {own.backends[name] for name in own.states}
        self.doubts: dict[str, str] = {}  # what was taken on trust, by reason
        # The layers whose matrices arrive transposed, each as [blocks, heads, rows, columns] on arrival.
        self.matrices: dict[str, Any] = {}

        if self._settings.checks_hash and peer.compatibility_hash != own.compatibility_hash:
            cause = "its backend, dtype, model or vLLM is not this server's, which vLLM's own check forbids"
            remedy = 'put "enforce_handshake_compat": false in this server\'s kv_connector_extra_config'
            raise Refusal(peer, "compatibility", cause, remedy)
        if (own.layers or self._converts) and max(peer.context_ranks, own.context_ranks) > 1:
            cause = "tokens are spread over ranks"
            raise Refusal(peer, "parallelism", cause, "run both without decode context parallelism")
        ranks_are_alike = (own.is_latent or own.kv_heads == 1) and not own.states
        if peer.stated_ranks not in (0, peer.tensor_ranks) and not ranks_are_alike:
            cause = f"it has {peer.stated_ranks} ranks, and the ticket says {peer.tensor_ranks}"
            raise Refusal(peer, "parallelism", cause, "have the router pass tp_size on")

        self.arriving = {name: self._form(name) for name in (own.forms if self._converts else own.layers)}
        if not self.arriving:
            self._check_plain()
            self._check_dtype(element_type(*self._dtypes()), element_type(*own.dtypes))
        if own.states:
            self._check_states()
        if max(peer.tensor_ranks, own.tensor_ranks) % min(peer.tensor_ranks, own.tensor_ranks):
            cause = f"NIXL cannot map its {peer.tensor_ranks} ranks to {own.tensor_ranks}"
            raise Refusal(peer, "parallelism", cause, f"{_SAME_RANKS}, or one a multiple of the other's")

    def _trust(self, reason: str, doubt: str, remedy: str, refuse: bool = False) -> None:
        if refuse or self._settings.mode == "strict":
            raise Refusal(self.peer, reason, doubt, remedy)
        self.doubts[reason] = f"{doubt}. To be sure, {remedy}."

    # Each layer that is converted

    def _form(self, name: str) -> Form:
        peer, packed = self.peer, self.peer.layers
        if packed and name not in packed:
            raise Refusal(peer, "layout", f"it has no packed layer {name}", "serve one model on both")
        dtype = packed[name].dtype if packed else element_type(*self._dtypes())
        self._check_dtype(dtype, self._own.forms[name].dtype)
        layout = packed[name].layout if packed else self._layout(name, dtype)
        if self._converts and layout not in (*_GPU_LAYOUTS, *PACKED):
            raise Refusal(peer, "layout", f"kvpack does not know their layout, {layout}", "upgrade kvpack")
        return Form(dtype, layout)

    def _dtypes(self) -> tuple[str, str]:
        if self.peer.dtypes is None:
            doubt = "its dtype is unknown, since it has no kvpack and its vLLM version or model differs"
            self._trust("dtype", doubt, _INSTALL, refuse=self._settings.require_known_dtype)
        return self.peer.dtypes or self._own.dtypes

    def _check_dtype(self, dtype: str, own: str) -> None:
        can_round = self._converts and {dtype, own} == {"float16", "bfloat16"}
        if dtype != own and not (can_round and self._settings.convert_dtype):
            remedy = "give both the same --dtype and --kv-cache-dtype"
            remedy += ", or set kvpack_convert_dtype" if can_round else ""
            raise Refusal(self.peer, "dtype", f"they hold {dtype}, not {own}", remedy)

    def _layout(self, name: str, dtype: str) -> str:
        """Of a layer that the peer does not announce as packed."""
        peer, settings = self.peer, self._settings
        backend = peer.backends.get(name, peer.backend)
        if backend == CPU_BACKEND or (peer.is_cpu and backend in self._state_backends):
            return self._cpu_layout(name, dtype)
        if dtype.startswith("float8") and backend in ("ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN"):
            doubt = "ROCm has two kinds of fp8 under one name"
            self._trust("dtype", doubt, "use a 16-bit cache", refuse=backend == "ROCM_ATTN")
        if backend == "ROCM_ATTN":
            if peer.tensor_ranks != self._own.tensor_ranks:
                cause = "NIXL cannot divide the pages of ROCM_ATTN by head"
                raise Refusal(peer, "parallelism", cause, _SAME_RANKS)
            return "rocm"
        if backend not in settings.plain_backends:
            self._check_backend_is_telling(backend)
            doubt = f"its backend {backend} is not in kvpack_plain_backends"
            remedy = "list it there if its rows are a token's key and then its value, or use another"
            self._trust("backend", doubt, remedy, refuse=backend not in settings.trusted_backends)
        return "plain"

    def _cpu_layout(self, name: str, dtype: str) -> str:
        """For a CPU peer without kvpack."""
        own, stated, model_dtype = self._own.forms[name], self._settings.peer_layout, self._dtypes()[0]
        if dtype == own.dtype and model_dtype != self._own.dtypes[0]:
            cause = f"their layout follows its model's dtype, {model_dtype}, not {self._own.dtypes[0]}"
            raise Refusal(self.peer, "dtype", cause, _INSTALL)
        _, _, own_size, row = self._own.caches[name].shape
        size = own_size * (self.peer.block_size or 1) // (self._own.block_size or 1)
        if not _vllm_reads_alike_everywhere(model_dtype, dtype, size, row // 2):
            if stated not in (None, "refuse"):
                return str(stated)
            doubt = "it does not run kvpack, so its layout is unknown, and differs if only one side has AMX"
            remedy = f"{_INSTALL}, or state its layout in kvpack_peer_layout"
            self._trust("layout", doubt, remedy, refuse=stated == "refuse" or own.layout == "plain")
        if dtype == own.dtype and size == own_size and own.layout != "plain":
            return own.layout
        return kvpack.vllm_layout(model_dtype, dtype, block_size=size, key_dim=row // 2)

    # The whole cache

    def check_that_nixl_joins_ranks(self) -> None:
        """Where vLLM would fail an assertion."""
        peer, own = self.peer, self._own
        if peer.tensor_ranks <= own.tensor_ranks or own.is_latent or own.joins_any_ranks:
            return
        if peer.tensor_ranks > own.kv_heads and not own.states:
            cause = f"its {peer.tensor_ranks} ranks repeat the model's {own.kv_heads} KV heads"
            remedy = f"give it a --tensor-parallel-size of at most {own.kv_heads}, or {_SAME_RANKS}"
            raise Refusal(peer, "parallelism", f"{cause}, and this vLLM cannot join such ranks", remedy)
        if peer.block_size != own.block_size and own.kv_heads > own.tensor_ranks:
            cause = (
                f"this vLLM joins several ranks only with blocks of {own.block_size}, not {peer.block_size}"
            )
            raise Refusal(peer, "parallelism", cause, "give both the same --block-size")

    def _check_backend_is_telling(self, backend: str) -> None:
        if backend in self._state_backends:
            cause = f"it names only the backend of its recurrent layers, {backend}, which any device may run"
            raise Refusal(self.peer, "backend", cause, _INSTALL)

    def _check_plain(self) -> None:
        """For a server that reads no packed layer."""
        peer, plain, named = self.peer, self._settings.plain_backends, self.peer.backends
        if peer.layers or peer.backend == CPU_BACKEND != self._own.backend:
            why = obstacle(self._own) or "this vLLM lacks what it needs"
            cause = f"they are packed for CPU attention, and kvpack cannot unpack them here, since {why}"
            raise Refusal(peer, "layout", cause, "mend that, or route its requests to a CPU server")
        if self._own.is_latent or len(self._own.states) == len(self._own.backends):
            return
        if not (peer.runs_kvpack or peer.in_gpu_memory or peer.backend in plain):
            self._check_backend_is_telling(peer.backend)
        pairs = {(named[name], own) for name, own in self._own.backends.items() if name in named}
        for theirs, own in pairs or [(peer.backend, self._own.backend)]:
            if theirs != own and (others := {theirs, own} - set(plain)):
                doubt = f"its backend {theirs} is not known to order a page as {own} does"
                remedy = "give both the same --attention-backend, or list both in kvpack_plain_backends"
                self._trust("backend", doubt, remedy, refuse=bool(others & _OWN_ORDER))

    def _check_states(self) -> None:
        peer, own = self.peer, self._own
        if peer.states:
            for name in own.states:
                self._check_state(name)
            return
        # Ranks may repeat part of the convolution's, so that is compared only between equal numbers.
        parts = slice(0 if peer.tensor_ranks == own.tensor_ranks else -1, None)
        theirs, ours = ([n * each.tensor_ranks for n in each.state_bytes][parts] for each in (peer, own))
        if theirs != ours:
            raise Refusal(peer, "state", "its recurrent state has another size", _SAME_STATE)
        is_plain = any(form.layout in _GPU_LAYOUTS for form in self.arriving.values())
        may_be_gpu = is_plain or peer.in_gpu_memory is not False
        doubt = "it does not say how it holds its recurrent state"
        self._trust("state", doubt, _INSTALL, refuse=not ours or (may_be_gpu and self._own.is_cpu))

    def _check_state(self, name: str) -> None:
        """Of a peer that describes it. Only the order of GDN's matrices may differ."""
        peer, own = self.peer, self._own
        form, own_form = peer.states.get(name, "missing"), own.states[name]
        if form.removesuffix(CPU_ORDER) != own_form.removesuffix(CPU_ORDER):
            raise Refusal(peer, "state", f"its recurrent state is {form}, not {own_form}", _SAME_STATE)
        theirs, ours = is_transposed(peer, name), is_transposed(own, name)
        if (form, theirs) != (own_form, ours) and name not in own.matrices:
            cause = f"its recurrent state is {form}, and kvpack does not know this server's order for that"
            remedy = "run both on the same kind of device and dtype, or for a GDN model turn ReplaySSM off"
            raise Refusal(peer, "state", cause, remedy)
        if (
            own.layers
            and name in own.matrices
            and not form.endswith(CPU_ORDER)
            and peer.device not in KNOWN_GDN_ORDER
        ):
            doubt = f"its device, {peer.device or 'which it does not name'}, may hold GDN state unlike CUDA"
            self._trust("state", doubt, "prefill on CUDA or ROCm" if peer.device else _INSTALL)
        if theirs != ours:
            if not self._converts:
                raise Refusal(
                    peer, "unconverted", "vLLM would not transpose its recurrent state", LET_CONVERT
                )
            view = own.matrices[name]
            self.matrices[name] = view.view(view.mT.shape) if theirs else view
