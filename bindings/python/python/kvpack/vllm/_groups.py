"""vLLM's cache groups, each with its own block table, and which of a peer's blocks fill a request's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ._handshake import Peer, Refusal
from ._layers import LAYOUTS, Layer, state_forms
from ._policies import policies

# vLLM's id for a block that a window has left behind.
_NULL = 0
_SAME_PROMPT = "have the router send both servers the same prompt"


class Extent(NamedTuple):
    """What the scheduler knows of a transfer."""

    end: int  # the token after its last
    request_tokens: int
    table_lengths: list[int]  # in each of the cache's groups, transferred or not


@dataclass(frozen=True, eq=False)
class Group:
    index: int  # among all the cache's groups
    layers: list[Layer]  # none if it holds recurrent state
    block_size: int
    window: int | None


def obstacle(worker: Any, layers: list[Layer]) -> str | None:
    """Why kvpack cannot convert for this worker, if it cannot."""
    if worker._TRANSFER_MODE != "pull":
        return "the connector pushes"
    by_token = {name for each in policies(worker.kv_cache_config) if each.is_by_token for name in each.names}
    known = {layer.name for layer in layers} & by_token
    if others := worker._layer_specs.keys() - known - state_forms(worker).keys():
        return f"the cache of {min(others)} is of a kind that kvpack does not know"
    if worker._physical_blocks_per_logical_kv_block != 1:
        return "the scheduler's block size is not the kernel's"
    if any(layer.layout not in LAYOUTS for layer in layers):
        return "vLLM reads a layout that kvpack does not know"
    return None


def groups_of(worker: Any, layers: list[Layer]) -> list[Group]:
    return [
        Group(
            index, [layer for layer in layers if layer.name in policy.names], policy.block_size, policy.window
        )
        for index, policy in enumerate(policies(worker.kv_cache_config))
        if index in worker.kv_cache_config.transfer_group_ids
    ]


class Pairing:
    """One peer's blocks against this server's. NIXL fills each of these with `ratio` whole ones of those."""

    def __init__(self, worker: Any, groups: list[Group], peer: Peer) -> None:
        self._groups, self._peer = groups, peer
        self.ratio, rest = divmod(worker.block_size, peer.block_size)
        # vLLM finds a peer's recurrent state by its ids, so it must then be left to expand them itself.
        self.blocks_per_id = 1 if all(group.layers for group in groups) else peer.blocks_per_id
        if rest:
            cause = (
                f"they hold {peer.block_size} tokens, and NIXL can only fill blocks of {worker.block_size} "
            )
            remedy = "make this server's --block-size a multiple of the peer's"
            raise Refusal(peer, "block_size", cause + "with whole ones", remedy)

        caches_prefixes = worker.vllm_config.cache_config.enable_prefix_caching
        remedy = "give both the same --block-size"
        for group in filter(lambda group: group.layers, groups):
            if group.block_size % self.ratio or (
                peer.blocks_per_id > 1 and group.block_size != worker.block_size
            ):
                raise Refusal(peer, "block_size", "NIXL would cut the blocks of one group in two", remedy)
            peer_size = group.block_size // self.ratio * peer.blocks_per_id
            # Part of a window's first block then never arrives, so it must not be cached.
            # And only a peer that runs kvpack keeps all that the window needs.
            can_pad = not caches_prefixes and peer.backends and (group.window or 0) > peer_size
            if group.window and peer_size % group.block_size and not can_pad:
                cause = f"it frees a sliding window's past in blocks of {peer_size}, not {group.block_size}"
                remedy += ", or the peer kvpack and this server --no-enable-prefix-caching"
                raise Refusal(peer, "block_size", cause, remedy)
        if self.blocks_per_id > 1 and caches_prefixes:
            cause = f"vLLM cannot cache a Mamba hybrid's blocks that the peer counts in {peer.blocks_per_id}s"
            raise Refusal(peer, "block_size", cause, "give this server --no-enable-prefix-caching")

    def peer_blocks(self, extent: Extent, blocks: list[list[int]], remote: Any) -> list[list[int]]:
        """In each group, the peer's blocks from the start of this request's `blocks` to its last token."""
        peer, end, held = self._peer, extent.end, remote.num_tokens  # which a router may drop
        if len(remote.block_ids) != len(self._groups):
            cause = f"it has {len(remote.block_ids)} cache groups, not {len(self._groups)}"
            raise Refusal(peer, "layout", cause, "give --disable-hybrid-kv-cache-manager to both or neither")
        # vLLM computes a request's last token again, so its slot must arrive but need not be filled.
        if held is not None and held < min(end, extent.request_tokens - 1):
            raise Refusal(peer, "length", f"it holds at most {held} of {end} tokens", _SAME_PROMPT)
        if held not in (None, end) and not all(group.layers for group in self._groups):
            raise Refusal(peer, "length", f"its recurrent state is of {held} tokens, not {end}", _SAME_PROMPT)
        return [
            self._in_group(group, extent, len(own), ids, held) if group.layers else ids
            for group, own, ids in zip(self._groups, blocks, remote.block_ids, strict=True)
        ]

    def _in_group(
        self, group: Group, extent: Extent, count: int, ids: list[int], held: int | None
    ) -> list[int]:
        peer, end, size = self._peer, extent.end, group.block_size // self.ratio
        per_id, table_length = peer.blocks_per_id, extent.table_lengths[group.index]
        if table_length != -(-end // group.block_size):
            cause = f"{table_length} blocks were allocated for {end} tokens"
            raise Refusal(peer, "error", cause, "report this as a bug")

        if held is None:
            held = end
            if len(ids) > -(-end // (size * per_id)) and any(each.window for each in self._groups):
                cause = f"it holds more than {end} tokens, and its window cannot be placed"
                raise Refusal(peer, "length", cause, "have the router pass remote_num_tokens on")
        # A window's list is clipped to its tail, so its last block places it.
        clipped = max(0, -(-held // (size * per_id)) - len(ids)) if group.window else 0
        table = [_NULL] * clipped + list(ids)
        if (room := len(table) * per_id * size) < end:
            raise Refusal(peer, "length", f"it holds at most {min(room, held)} of {end} tokens", _SAME_PROMPT)
        places = range((table_length - count) * self.ratio, -(-end // size))
        found = [table[at // per_id] * per_id + at % per_id for at in places if table[at // per_id] != _NULL]

        if missing := len(places) - len(found):
            first_found, first_computed = (places.start + missing) * size, min(end, extent.request_tokens - 1)
            if not (
                group.window and missing < self.ratio and first_found + group.window <= first_computed + 1
            ):
                raise Refusal(peer, "length", f"it has freed blocks that {end} tokens need", _SAME_PROMPT)
            # Attention gives no weight to what is before the window, so any numbers do, but NaN does not.
            found = found[:1] * missing + found
        return [block // self.blocks_per_id for block in found[:: self.blocks_per_id]]
