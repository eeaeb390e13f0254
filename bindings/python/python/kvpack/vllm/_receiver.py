"""Converts each received request, in place of vLLM's post-processing."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import kvpack

from ._gate import Admission, Form
from ._groups import Extent, Group, Pairing, groups_of
from ._handshake import Peer, Refusal
from ._layers import Layer, log_layout_once
from ._report import Report

_Stock = Callable[..., Any]


class _Conversion:
    """A group's layers of one shape and one pair of forms, which take one call."""

    def __init__(self, caches: list[Any], arriving: Form, own: Form, ratio: int) -> None:
        _, heads, self._block_size, row = caches[0].shape
        self._caches, self._layouts, self._ratio = caches, (arriving.layout, own.layout), ratio
        self._only_the_tail = arriving == own and ratio == 1
        self._block_bytes: int = len(caches) * caches[0][0].nbytes
        self._cast: Any = "round" if arriving.dtype != own.dtype else None
        dtype = getattr(torch, arriving.dtype) if self._cast else caches[0].dtype
        self._as_written = [
            cache.view(dtype).view(-1, heads, self._block_size // ratio, row) for cache in caches
        ]
        self._destination = _fused(caches, own.layout)
        self._source = None if arriving.layout == "rocm" else _fused(self._as_written, arriving.layout)

        peer_size = self._block_size // ratio
        self.route = f"{arriving.layout} of {peer_size} tokens to {own.layout} of {self._block_size}"
        self.route += f", rounding {arriving.dtype} to {own.dtype}" if self._cast else ""

    def run(self, blocks: list[int], num_tokens: int) -> int:
        """Gives the bytes written."""
        if self._only_the_tail:
            full, num_tokens = divmod(num_tokens, self._block_size)
            blocks = blocks[full:]
        options = {"num_tokens": num_tokens, "cast": self._cast, "threads": "openmp"}
        if blocks and self._source:
            kvpack.convert(self._source, self._destination, blocks, **options)
        elif blocks:
            # A ROCm page has all heads' keys before their values, which cannot be changed in place.
            pages = [block * self._ratio + part for block in blocks for part in range(self._ratio)]
            for written, cache in zip(self._as_written, self._caches, strict=True):
                source, destination = _rocm(written[pages]), _fused([cache], self._layouts[1])
                kvpack.convert(source, destination, range(len(pages)), blocks, **options)
        return len(blocks) * self._block_bytes


def _fused(caches: list[Any], layout: str) -> kvpack.Cache:
    return kvpack.Cache.fused(caches, order="head-major", layout=layout)


def _rocm(pages: Any) -> kvpack.Cache:
    count, heads, block_size, row = pages.shape
    keys, values = pages.view(count, 2, heads, row // 2, block_size).unbind(1)
    keys = keys.view(count, heads, -1, block_size, 16 // pages.element_size())
    return kvpack.Cache.split(keys, values, order="head-major", layout="rocm")


@dataclass
class _Route:
    peer: Peer
    pairing: Pairing
    conversions: list[list[_Conversion]]  # by group


@dataclass
class _Load:
    """One request's transfer."""

    extent: Extent
    blocks: list[list[int]]  # by group, up to the last token
    remote: Any  # as the peer described it
    route: _Route | None = None


class Receiver:
    """Converts blocks as they arrive. A method that takes `stock` runs in place of that one of vLLM's."""

    def __init__(self, worker: Any, layers: list[Layer], report: Report) -> None:
        self._worker, self._groups, self._report = worker, groups_of(worker, layers), report
        self._routes: dict[str, _Route] = {}
        self._loads: dict[str, _Load] = {}
        for layer in layers:
            log_layout_once(layer.layout)

    def expect(self, engine_id: str, admission: Admission) -> None:
        peer, pairing = admission.peer, Pairing(self._worker, self._groups, admission.peer)
        try:
            conversions = [_conversions(group, admission, pairing.ratio) for group in self._groups]
        except (RuntimeError, ValueError) as error:
            cause = f"this cache cannot be read as blocks of the peer's ({error})"
            raise Refusal(peer, "block_size", cause, "give both the same --block-size") from None
        self._routes[engine_id] = _Route(peer, pairing, conversions)
        admission.route = "; ".join(sorted({each.route for group in conversions for each in group}))

    def add_agent(self, stock: _Stock, agent: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM would pack another backend's blocks itself, or with a hybrid cache refuse them.
        agent.attn_backend_name = self._worker.backend_name
        agent.physical_blocks_per_logical_kv_block = self._routes[agent.engine_id].pairing.blocks_per_id
        return stock(agent, *args, **kwargs)

    def forget(self, stock: _Stock, engine_id: str, **kwargs: Any) -> None:
        self._routes.pop(engine_id, None)
        stock(engine_id, **kwargs)

    def start(self, stock: _Stock, metadata: Any) -> None:
        for request, meta in metadata.reqs_to_recv.items():
            if any(meta.local_block_ids):
                blocks = [list(ids) for ids in meta.local_block_ids]
                self._loads[request] = _Load(metadata.kvpack_extents[request], blocks, copy.copy(meta.remote))
        stock(metadata)

    def read(self, stock: _Stock, request: str, meta: Any) -> None:
        """Pairs the blocks itself: vLLM 0.32 counts from the end, which is wrong between block sizes."""
        if load := self._loads.get(request):
            load.route = self._routes.get(meta.remote.engine_id)
            if load.route is None:  # called again after the handshake
                self._worker._background_nixl_handshake(request, meta.remote.engine_id, meta)
                return
            try:
                meta.remote.block_ids = load.route.pairing.peer_blocks(load.extent, load.blocks, load.remote)
            except Refusal as refusal:
                self._report.refused_transfer(refusal)
                self._worker._failed_recv_reqs.put(request)
                return
            meta.remote.num_tokens = load.extent.end
        stock(request, meta)

    def finish(self, stock: _Stock) -> Any:
        results = stock()
        for request in results.finished_recving & self._loads.keys():
            load = self._loads.pop(request)
            if request in results.failed_recving or not self._convert(load):
                results.failed_recving.add(request)
                # What did arrive may hold NaN, and would be the next owner's unused slots.
                for group, blocks in zip(self._groups, load.blocks, strict=True):
                    for layer in group.layers:
                        layer.cache[blocks] = 0
        return results

    def _convert(self, load: _Load) -> bool:
        if load.route is None:  # vLLM read them without kvpack's knowledge
            return False
        start, written, extent = time.perf_counter(), 0, load.extent
        end = min(extent.end, load.remote.num_tokens or extent.end)
        try:
            for group, blocks, conversions in zip(
                self._groups, load.blocks, load.route.conversions, strict=True
            ):
                first = (extent.table_lengths[group.index] - len(blocks)) * group.block_size
                written += sum(conversion.run(blocks, end - first) for conversion in conversions)
        except Exception as error:  # fail this request, and keep serving the others
            cause = f"it could not convert them ({error!r})"
            self._report.refused_transfer(Refusal(load.route.peer, "error", cause, "report this as a bug"))
            return False
        self._report.conversion(written, time.perf_counter() - start)
        return True


def _conversions(group: Group, admission: Admission, ratio: int) -> list[_Conversion]:
    alike = defaultdict(list)
    for layer in group.layers:
        alike[admission.arriving[layer], Form(layer.dtype, layer.layout), layer.cache.shape].append(
            layer.cache
        )
    return [_Conversion(caches, arriving, own, ratio) for (arriving, own, _), caches in alike.items()]
