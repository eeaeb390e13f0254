"""Converts each received request, in place of vLLM's post-processing."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kvpack

from ._internals import logger
from ._layers import LAYOUTS, Layer, log_layout_once
from ._peers import Peer, Refusal

_Stock = Callable[..., Any]


def obstacle(worker: Any, layers: list[Layer]) -> str | None:
    """Why a `Receiver` cannot serve this worker, if it cannot."""
    if worker._TRANSFER_MODE != "pull":
        return "the connector pushes"
    groups = worker.kv_cache_config.transfer_groups
    if worker._is_hma_required or len(groups) != 1 or len(layers) != len(worker._layer_specs):
        return "the model has a hybrid KV cache"
    if worker._physical_blocks_per_logical_kv_block != 1:
        return "the scheduler's block size is not the kernel's"
    if any(layer.layout not in LAYOUTS for layer in layers):
        return "vLLM reads a layout that kvpack does not know"
    return None


class _Conversion:
    """Layers of one shape and one pair of layouts, which take one call."""

    def __init__(self, caches: list[Any], arriving: str, layout: str, peer_block_size: int) -> None:
        _, heads, self._block_size, row = caches[0].shape
        self._only_the_tail = (arriving, peer_block_size) == (layout, self._block_size)
        # NIXL fills each of this server's blocks with whole blocks of the peer's, one after another.
        as_written = [cache.view(-1, heads, peer_block_size, row) for cache in caches]
        self._source = kvpack.Cache.fused(as_written, order="head-major", layout=arriving)
        self._destination = kvpack.Cache.fused(caches, order="head-major", layout=layout)

    def run(self, blocks: list[int], num_tokens: int) -> None:
        if self._only_the_tail:
            full, num_tokens = divmod(num_tokens, self._block_size)
            blocks = blocks[full:]
        if blocks:
            kvpack.convert(self._source, self._destination, blocks, num_tokens=num_tokens, threads="openmp")


@dataclass
class _Load:
    """One request's transfer."""

    blocks: list[int]
    first_token: int  # those before it were in the prefix cache
    num_tokens: int
    request_tokens: int
    peer_block_ids: list[int]  # from the prompt's start
    peer_tokens: int | None  # a router may drop it
    conversions: list[_Conversion] | None = None

    def peer_blocks(self, peer: Peer, block_size: int) -> list[int]:
        """The peer's blocks that hold exactly these tokens."""
        if len(self.blocks) != -(-self.num_tokens // block_size):
            raise peer.refusal(f"{len(self.blocks)} blocks were allocated for {self.num_tokens} tokens")
        end = self.first_token + self.num_tokens
        per_id = peer.blocks_per_id
        blocks = [block_id * per_id + part for block_id in self.peer_block_ids for part in range(per_id)]
        room = len(blocks) * peer.block_size
        # vLLM computes a request's last token again, so its slot must arrive but need not be filled.
        needed = min(end, self.request_tokens - 1)
        if room < end or (self.peer_tokens is not None and self.peer_tokens < needed):
            raise peer.refusal(f"it holds at most {min(room, self.peer_tokens or room)} of {end} tokens")
        return blocks[self.first_token // peer.block_size : -(-end // peer.block_size)]


class Receiver:
    """Converts blocks as they arrive. A method that takes `stock` runs in place of that one of vLLM's."""

    def __init__(self, worker: Any, layers: list[Layer]) -> None:
        self._worker, self._layers = worker, layers
        self._peers: dict[str, tuple[Peer, list[_Conversion]]] = {}
        self._loads: dict[str, _Load] = {}
        for layer in layers:
            log_layout_once(layer.layout)

    def expect(self, engine_id: str, peer: Peer, layouts: list[str]) -> None:
        block_size = self._worker.block_size
        alike = defaultdict(list)
        for layer, arriving in zip(self._layers, layouts, strict=True):
            alike[arriving, layer.layout, layer.cache.shape, layer.cache.dtype].append(layer.cache)
        conversions = [_Conversion(caches, *key[:2], peer.block_size) for key, caches in alike.items()]
        self._peers[engine_id] = peer, conversions
        for arriving, layout in sorted({key[:2] for key in alike}):
            logger.info(
                "kvpack takes blocks from %s: %s of %d tokens to %s of %d",
                *(peer.address, arriving, peer.block_size, layout, block_size),
            )

    def add_agent(self, stock: _Stock, agent: Any, *args: Any, **kwargs: Any) -> Any:
        agent.physical_blocks_per_logical_kv_block = 1  # `_Load.peer_blocks` expands the ids
        return stock(agent, *args, **kwargs)

    def forget(self, stock: _Stock, engine_id: str, **kwargs: Any) -> None:
        self._peers.pop(engine_id, None)
        stock(engine_id, **kwargs)

    def start(self, stock: _Stock, metadata: Any) -> None:
        (group,) = self._worker.kv_cache_config.transfer_group_ids
        for request, meta in metadata.reqs_to_recv.items():
            if any(meta.local_block_ids):
                num_tokens, request_tokens = metadata.kvpack_num_tokens[request]
                self._loads[request] = _Load(
                    blocks=list(meta.local_block_ids[0]),
                    first_token=meta.local_num_computed_blocks[group] * self._worker.block_size,
                    num_tokens=num_tokens,
                    request_tokens=request_tokens,
                    peer_block_ids=meta.remote.block_ids[0],
                    peer_tokens=meta.remote.num_tokens,
                )
        stock(metadata)

    def read(self, stock: _Stock, request: str, meta: Any) -> None:
        """Pairs the blocks itself: vLLM 0.32 counts from the end, which is wrong between block sizes."""
        if load := self._loads.get(request):
            admitted = self._peers.get(meta.remote.engine_id)
            if admitted is None:  # called again after the handshake
                self._worker._background_nixl_handshake(request, meta.remote.engine_id, meta)
                return
            peer, load.conversions = admitted
            try:
                meta.remote.block_ids = [load.peer_blocks(peer, self._worker.block_size)]
            except Refusal as refusal:
                logger.error("%s (request %s)", refusal, request)
                self._worker._failed_recv_reqs.put(request)
                return
            meta.remote.num_tokens = load.num_tokens
        stock(request, meta)

    def finish(self, stock: _Stock) -> Any:
        results = stock()
        for request in results.finished_recving & self._loads.keys():
            load = self._loads.pop(request)
            if request not in results.failed_recving:
                try:
                    self._convert(load)
                    continue
                except Exception:  # fail this request, and keep serving the others
                    logger.exception("kvpack could not convert the blocks of request %s", request)
                    results.failed_recving.add(request)
            # What did arrive may hold NaN, and would be the next owner's unused slots.
            for layer in self._layers:
                layer.cache[load.blocks] = 0
        return results

    def _convert(self, load: _Load) -> None:
        if load.conversions is None:
            raise Refusal("vLLM read them without kvpack's knowledge")
        live = load.num_tokens
        if load.peer_tokens is not None:
            live = min(live, load.peer_tokens - load.first_token)
        for conversion in load.conversions:
            conversion.run(load.blocks, live)
