"""Which of a peer's blocks fill a request's, in each of the cache's groups."""

from ..compat import Group
from ..formats import NULL, LocalCache, Peer, Refusal
from ..tickets.orders import Load

_SAME_PROMPT = "have the router send both servers the same prompt"
_SAME_SIZE = "give both the same --block-size"


class Pairing:
    """One peer's blocks against this server's. NIXL fills each of these with `ratio` whole ones of those.

    Blocks in shared memory may have any size.
    """

    def __init__(self, own: LocalCache, peer: Peer, is_shared: bool = False) -> None:
        self._groups, self._peer, self._per_id = own.groups, peer, max(peer.blocks_per_id)
        self._block_size, self._is_shared = own.block_size, is_shared
        self.ratio, rest = divmod(own.block_size, peer.block_size)
        # vLLM finds a peer's recurrent state by its ids, so it must then be left to expand them itself.
        self._left_per_id = self._per_id if own.states and not is_shared else 1
        is_alike = peer.block_size == own.block_size and peer.blocks_per_id == own.blocks_per_id
        if not (own.pairs_blocks or is_alike):
            cause = f"they hold {peer.block_size * self._per_id} tokens, not {own.block_size}"
            raise Refusal("block_size", f"{cause}, and on this path they must be alike", _SAME_SIZE)
        if rest and not is_shared:
            cause = f"they hold {peer.block_size} tokens, and NIXL can only fill blocks of {own.block_size} "
            remedy = "make this server's --block-size a multiple of the peer's"
            raise Refusal("block_size", cause + "with whole ones", remedy)

        by_token = [group for group in own.groups if group.is_by_token]
        for group in by_token:
            is_uneven = len(peer.blocks_per_id) > 1 or group.block_size != own.block_size
            if group.block_size * peer.block_size % own.block_size or (self._per_id > 1 and is_uneven):
                raise Refusal("block_size", "NIXL would cut the blocks of one group in two", _SAME_SIZE)
            peer_size = self._peer_size(group) * self._per_id
            # Part of a window's first block then never arrives, so it must not be cached.
            can_pad = not own.caches_prefixes and (group.window or 0) > peer_size
            if group.window and peer_size % group.block_size and not can_pad:
                cause = f"it frees a sliding window's past in blocks of {peer_size}, not {group.block_size}"
                remedy = f"{_SAME_SIZE}, or this server --no-enable-prefix-caching"
                raise Refusal("block_size", cause, remedy)
        if self._left_per_id > 1 and own.caches_prefixes:
            cause = f"vLLM cannot cache a Mamba hybrid's blocks that the peer counts in {self._per_id}s"
            raise Refusal("block_size", cause, "give this server --no-enable-prefix-caching")
        # vLLM may place every group by one block size. Whole blocks leave it nothing to get wrong.
        is_mixed = any(group.block_size != own.block_size for group in by_token)
        self._whole_size = own.block_size if is_mixed else 1

    def _peer_size(self, group: Group) -> int:
        return group.block_size * self._peer.block_size // self._block_size

    def peer_blocks(self, load: Load) -> tuple[list[list[int]], int]:
        """In each group, the peer's blocks from the start of the load's own; and the token after them.

        For shared memory they start with the prompt, and those that are not needed are null.
        """
        assert load.promise
        held, tables = load.promise.contents.tokens, load.promise.fields["remote_block_ids"]
        found = [
            self._in_group(it, load, len(own), ids, held) if it.is_by_token else self._states(len(own), ids)
            for it, own, ids in zip(self._groups, load.blocks, tables, strict=True)
        ]
        return found, load.end + -load.end % self._whole_size

    def _states(self, count: int, ids: list[int]) -> list[int]:
        """As vLLM pairs them: the peer's last ones. This server may have one more, for its own next token."""
        is_alike = self._peer.block_size * self._per_id == self._block_size or not self._is_shared
        if count > len(ids) + bool(ids) or (max(count, len(ids)) > 1 and not is_alike):
            cause = f"its {len(ids)} recurrent states cannot be paired with {count}"
            raise Refusal("state", cause, f"{_SAME_SIZE} and --mamba-cache-mode")
        return ids[max(0, len(ids) - count) :] if self._is_shared else ids

    def _in_group(self, group: Group, load: Load, count: int, ids: list[int], held: int) -> list[int]:
        end, per_id = load.end, self._per_id
        size, table_length = self._peer_size(group), load.table_lengths[group.position]
        if table_length != -(-end // group.block_size):
            raise LookupError(f"{table_length} blocks were allocated for {end} tokens")
        # A window's list is clipped to its tail, so its last block places it.
        clipped = max(0, -(-held // (size * per_id)) - len(ids)) if group.window else 0
        table = [NULL] * clipped + list(ids)
        first = (table_length - count) * group.block_size
        places = range(first // size, -(-end // size))
        found = [table[at // per_id] * per_id + at % per_id for at in places if table[at // per_id] != NULL]

        if missing := len(places) - len(found):
            first_found, first_computed = (places.start + missing) * size, min(end, load.request_tokens - 1)
            is_before_window = group.window and first_found + group.window <= first_computed + 1
            if not (is_before_window and first_found < first + group.block_size):
                raise Refusal("length", f"it has freed blocks that {end} tokens need", _SAME_PROMPT)
            # Attention gives no weight to what is before the window, so any numbers do, but NaN does not.
            found = found[:1] * missing + found
        if self._is_shared:
            return [NULL] * places.start + found
        if self._whole_size > 1:
            found += found[-1:] * (-len(found) % self.ratio)
        return [block // self._left_per_id for block in found[:: self._left_per_id]]
