"""Moving tokens between a device and pinned memory, with only what torch offers on every device.

Each function takes the memory that it keeps when it is called, and moves nothing until its result is used.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._native import Cache
from .sides import Place, Side

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# To index a row, torch may spread each of four indices over all the rows.
_INDEX_BYTES = 4 * 8


@dataclass(frozen=True)
class Piece:
    """Some heads of one layer, counted from the first that moves."""

    layer: int
    tensors: list[list[Any]]
    scales: list[list[float]]  # of all the source's heads, or of each
    heads: range


class Stage:
    """Pinned memory for `depth` pieces of a device's side, as plain [blocks, heads, tokens, channels]."""

    def __init__(self, side: Side, depth: int, shape: tuple[int, int, int]) -> None:
        self.side, self._shape = side, shape
        channel_bytes = math.prod(shape) * side.element.size
        # Whole cache lines, so that each can be viewed as any type.
        lengths = [-(-channel_bytes * place.channels.count // 64) * 64 for place in side.joined_places]
        memory = torch.empty(depth, sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._slots = [slot.split(lengths) for slot in memory]
        self._views: dict[tuple[int, int], tuple[list[Any], Cache]] = {}
        self.depth = depth
        self.device_bytes = sum(lengths) + _INDEX_BYTES * math.prod(shape)

    def view(self, turn: int, heads: int) -> tuple[list[Any], Cache]:
        """A flat tensor for each of the side's joined places, and the description of them all."""
        key, side = (turn % self.depth, heads), self.side
        if key not in self._views:
            blocks, _, tokens = self._shape
            shapes = [(blocks, heads, tokens, place.channels.count) for place in side.joined_places]
            slot = (half.view(_INTEGERS[side.element.size]) for half in self._slots[key[0]])
            flat = [half[: math.prod(shape)] for half, shape in zip(slot, shapes, strict=True)]
            self._views[key] = flat, _described(side, *map(torch.Tensor.view, flat, shapes))
        return self._views[key]


def _described(side: Side, keys: Any, values: Any = None) -> Cache:
    if values is not None:
        return Cache.split(keys, values, order="head-major", dtype=side.element.name)
    if side.whole_rows:
        return Cache.fused(
            keys, order="head-major", key_dim=side.places[0].channels.count, dtype=side.element.name
        )
    return Cache.latent(keys, dtype=side.element.name)


def arrivals(stage: Stage, pieces: list[Piece], origins: Any) -> Iterator[Cache]:
    """Each piece's tokens in the destination's order. The next piece is on its way meanwhile."""
    side, anchor = stage.side, pieces[0].tensors[0][0]
    indices = [_indices(anchor, origins.clamp(min=0), side, place) for place in side.joined_places]
    zeros = _beside(anchor, origins[..., None, None] < 0) if (origins < 0).any() else None
    heads = _beside(anchor, side.first_head + torch.arange(pieces[-1].heads.stop, device="cpu")[:, None])

    def prepared(turn: int, piece: Piece) -> tuple[list[tuple[Any, Any, Any]], Cache]:
        halves, cache = stage.view(turn, len(piece.heads))
        chosen, gathers = heads[piece.heads.start : piece.heads.stop], []
        for half, (block, *token) in enumerate(indices):
            view = _by_formula(piece.tensors[0][half], side, side.joined_places[half])
            target = halves[half].view(view.dtype).view(len(origins), len(piece.heads), -1, *view.shape[4:])
            gathers.append((view, (block, chosen, *token), target))
        return gathers, cache

    def fetched(turns: list[tuple[list[tuple[Any, Any, Any]], Cache]]) -> Iterator[Cache]:
        pending: deque[tuple[Any, Cache]] = deque()
        for turn, (gathers, cache) in enumerate(turns, start=1):
            for view, index, target in gathers:
                target.copy_(
                    view[index] if zeros is None else view[index].masked_fill_(zeros, 0), non_blocking=True
                )
            pending.append((queued(stage.side.device), cache))
            while len(pending) == stage.depth or (pending and turn == len(pieces)):
                arrived, cache = pending.popleft()
                arrived.synchronize()
                yield cache

    # All at once, since between pieces Python runs from cold caches while the CPU's kernels wait.
    return fetched([prepared(*each) for each in enumerate(pieces)])


def departures(stage: Stage, pieces: list[Piece], slots: Any) -> Iterator[Cache]:
    """A place for each piece. Once it is filled, its tokens go to the device's `slots`."""
    anchor, targets = pieces[0].tensors[1][0], _targets(stage.side, pieces, slots)

    def sent() -> Iterator[Cache]:
        queued(stage.side.device).synchronize()  # what is queued may still be writing a source on the host
        pending: deque[Any] = deque()
        for turn, piece in enumerate(pieces):
            if len(pending) == stage.depth:
                pending.popleft().synchronize()
            halves, cache = stage.view(turn, len(piece.heads))
            yield cache
            for half, (view, index) in zip(halves, targets[turn], strict=True):
                rows = half.view(view.dtype).view(len(piece.heads), -1, *view.shape[4:])
                view[index] = _beside(anchor, rows, non_blocking=True).transpose(0, 1)
            pending.append(queued(stage.side.device))
        pending[-1].synchronize()

    return sent()


def zeroing(side: Side, pieces: list[Piece], slots: Any) -> tuple[Callable[[], None], int]:
    """What zeroes the device's `slots`, and the most bytes that it takes there meanwhile."""
    targets, zero = _targets(side, pieces, slots), pieces[0].tensors[1][0].new_zeros(1, dtype=torch.int64)

    def run() -> None:
        for view, index in itertools.chain.from_iterable(targets):
            view[index] = zero.view(view.dtype)[0]
        queued(side.device).synchronize()

    return run, _INDEX_BYTES * len(slots)


def queued(device: str | None) -> Any:
    """An event that follows what has been queued on a device."""
    module = torch.get_device_module(device)
    event = module.Event()
    event.record(module.current_stream(device))
    return event


def _targets(side: Side, pieces: list[Piece], slots: Any) -> list[list[tuple[Any, tuple[Any, ...]]]]:
    """For each piece and joined place, a view of the destination and the index of those slots in it."""
    indices = [_indices(pieces[0].tensors[1][0], slots, side, place) for place in side.joined_places]

    def target(piece: Piece, half: int) -> tuple[Any, tuple[Any, ...]]:
        heads = slice(side.first_head + piece.heads.start, side.first_head + piece.heads.stop)
        block, *token = indices[half]
        return _by_formula(piece.tensors[1][half], side, side.joined_places[half]), (block, heads, *token)

    return [[target(piece, half) for half in range(len(indices))] for piece in pieces]


def _beside(anchor: Any, tensor: Any, non_blocking: bool = False) -> Any:
    """A copy on the anchor's device."""
    return anchor.new_empty(tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=non_blocking)


def _indices(anchor: Any, slots: Any, side: Side, place: Place) -> list[Any]:
    """Where slots lie on the axes of blocks and of tokens that `_by_formula` gives."""
    tokens, run = slots % side.block_size, place.tokens.run
    return list(_beside(anchor, torch.stack([slots // side.block_size, tokens // run, tokens % run])))


def _by_formula(tensor: Any, side: Side, place: Place) -> Any:
    """Keys or values as integers of [blocks, heads, runs of tokens, tokens, runs of channels, channels]."""
    tokens, channels, size = place.tokens, place.channels, side.element.size
    shape = [side.blocks, side.heads, tokens.count // tokens.run, tokens.run, channels.count // channels.run]
    strides = [place.block, place.head, tokens.outer, tokens.inner, channels.outer]
    offset = tensor.storage_offset() + place.offset
    # Indexing takes as long for a wide element as for a narrow one.
    address = tensor.data_ptr() // size + place.offset
    merged = math.gcd(8 // size, channels.run, offset, address, *strides) if channels.inner == 1 else 1
    return tensor.new_empty(0, dtype=_INTEGERS[merged * size]).set_(
        tensor.untyped_storage(),
        offset // merged,
        [*shape, channels.run // merged],
        [*(stride // merged for stride in strides), channels.inner],
    )
