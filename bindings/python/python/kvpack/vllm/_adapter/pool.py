"""The scheduler's pool of blocks, as a store's connector is given it."""

from typing import Any

from .._handoff.transit import Transit
from .names import BlockHashes


class WatchedPool:
    """A connector may save cached blocks that no request holds, which it must first take from the pool."""

    def __init__(self, pool: Any, transit: Transit) -> None:
        self._pool, self._transit, self._hashes = pool, transit, BlockHashes.of()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def touch(self, blocks: Any) -> None:
        self._pool.touch(blocks)
        for block in blocks:
            if block.block_hash:
                self._transit.pin(self._hashes.get_group_id(block.block_hash), block.block_id)
