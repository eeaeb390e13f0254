"""The staged way: tokens pass through pinned memory, and the CPU converts a piece as the next moves."""

import math
from typing import TYPE_CHECKING, Any

import torch

from .._native import Cache, Dequantize, Quantize, _Batch, convert
from . import sides
from .sides import Side
from .stage import Piece, Stage, arrivals, departures

if TYPE_CHECKING:
    from .._native import _Threads

# A larger layer moves a few heads at a time. Much smaller pieces would be mostly Python's overhead.
_PIECE_BYTES = 64 << 20


def run(batch: _Batch, caches: tuple[Cache, Cache], backend: str | None, threads: "_Threads") -> None:
    source, destination = map(sides.read, batch.sides)
    slots, origins = torch.frombuffer(batch.moves(), dtype=torch.int64).view(-1, 2).unbind(1)
    token_bytes = sum(place.channels.count for place in source.places) * max(
        source.element.size, destination.element.size
    )
    most_heads = -(-batch.heads // math.ceil(batch.heads * len(slots) * token_bytes / _PIECE_BYTES))
    pieces = [
        Piece(*batch.layer(position), range(first, min(first + most_heads, batch.heads)))
        for position in range(len(batch))
        for first in range(0, batch.heads, most_heads)
    ]
    # Two pieces are in pinned memory at a time.
    depth = 1 if source.device and destination.device else 2

    request: dict[str, Any]
    if destination.device:
        if source.device:
            blocks, positions = [0], torch.arange(len(slots), device="cpu")
        else:
            blocks, positions = _compacted(origins, source.block_size)
        # The token after the last becomes zero.
        tokens = int(positions.max()) + 1
        request = {"blocks": blocks, "destination_blocks": [0], "num_tokens": tokens}
        stage = Stage(destination, depth, (1, most_heads, tokens + 1))
        destinations = departures(stage, pieces, slots, positions.remainder(tokens + 1))
    else:
        destinations = iter([caches[1]._layer(piece.layer) for piece in pieces])
        request = {"slots": slots}
        if batch.fills_blocks:
            ids = slots[:: destination.block_size] // destination.block_size
            request = {"blocks": torch.arange(len(ids), device="cpu"), "destination_blocks": ids}
    if source.device:
        origins = origins.reshape(len(request.get("blocks", [0])), 1, -1)
        sources = arrivals(
            Stage(source, depth, (len(origins), most_heads, origins.shape[2])), pieces, origins
        )
    else:
        sources = iter([caches[0]._layer(piece.layer) for piece in pieces])

    rotary, rotary_dim = batch.rotary or (None, None)
    request |= {"rotary": rotary, "rotary_dim": rotary_dim, "backend": backend, "threads": threads}
    # Being strict also resumes `destinations` after its last piece, which sends that.
    for piece, read, written in zip(pieces, sources, destinations, strict=True):
        heads = range(source.first_head + piece.heads.start, source.first_head + piece.heads.stop)
        convert(
            read,
            written,
            heads=None if source.device else heads,
            destination_head=0 if destination.device else destination.first_head + piece.heads.start,
            cast=_cast(
                source, destination, piece.scales[heads.start : heads.stop] if source.device else piece.scales
            ),
            **request,
        )


def _compacted(origins: Any, block_size: int) -> tuple[Any, Any]:
    """The blocks that hold these slots, and each slot's position in just those blocks. -1 stays."""
    live, positions = origins >= 0, origins.clone()
    blocks, indices = torch.unique(origins[live] // block_size, return_inverse=True)
    positions[live] = indices * block_size + origins[live] % block_size
    return blocks, positions


def _cast(source: Side, destination: Side, scales: list[list[float]]) -> Any:
    if (source.element.size == 1) == (destination.element.size == 1):
        return "round"
    return (Quantize if destination.element.size == 1 else Dequantize)(*zip(*scales, strict=True))
