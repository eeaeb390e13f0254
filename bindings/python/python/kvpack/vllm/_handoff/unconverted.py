"""Where kvpack does not convert, vLLM's own post-processing runs. This refuses what that would get wrong."""

from .admission import LET_CONVERT, Admission
from .sides import CPU_BACKEND, Refusal, Server, Side


class Unconverted:
    def __init__(self, own: Server) -> None:
        self._own = own
        # From its first GPU peer on, vLLM packs the blocks of every peer. None before any peer.
        self._packs: bool | None = None

    def check(self, admission: Admission) -> None:
        peer, is_plain = admission.peer, all(form.layout == "plain" for form in admission.arriving.values())
        fault = self._fault_with_plain(peer) if is_plain else self._fault_with_packed(admission)
        if not fault and peer.blocks_per_id and peer.blocks_per_id != self._own.blocks_per_id:
            fault = f"vLLM would misplace blocks that the peer counts in groups of {max(peer.blocks_per_id)}"
        if fault:
            raise Refusal(peer, "unconverted", fault, LET_CONVERT)
        self._packs = is_plain

    def _fault_with_plain(self, peer: Side) -> str | None:
        own = self._own
        is_hybrid = any(group.window or group.chunk or not group.is_by_token for group in own.groups)
        if own.settings.pushes or own.backend != CPU_BACKEND or is_hybrid:
            return "vLLM would not pack them"
        if self._packs is False:
            return "vLLM would from now on pack the blocks of its CPU peers a second time"
        if len({cache.data_ptr() for cache in own.caches.values()}) < len(own.caches):
            return "vLLM would pack twice the layers that share a cache"
        if any(form.dtype.startswith("float8") for form in own.layers.values()):
            return "vLLM cannot pack fp8"
        if peer.block_size != own.block_size and own.caches_prefixes:
            return f"vLLM may misplace blocks of {peer.block_size} tokens after a prefix-cache hit"
        return None

    def _fault_with_packed(self, admission: Admission) -> str | None:
        if self._packs:
            return "vLLM has met a GPU peer and would pack them a second time"
        if admission.peer.block_size != self._own.block_size:
            return f"they hold {admission.peer.block_size} tokens, not {self._own.block_size}"
        for name, form in admission.arriving.items():
            if form.layout != (own := self._own.layers[name].layout):
                return f"their layout is {form.layout}, not {own}"
        return None
