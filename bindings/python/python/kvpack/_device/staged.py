"""The staged way: tokens pass through pinned memory, and the CPU converts a piece as the next moves."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from .._native import Cache, _Batch, convert
from . import sides
from .stage import Piece, Stage, arrivals, departures, zeroing

if TYPE_CHECKING:
    from .._native import _Cast, _Threads

# The source, the destination, the cast and the backend, as `convert` was given them.
Arguments: TypeAlias = "tuple[Cache, Cache, _Cast | None, str | None]"

# What to run, and the most bytes that it takes meanwhile on a device, and on the host.
_Step: TypeAlias = tuple[Callable[[], None], int, int]

# A larger layer moves a few heads at a time. Much smaller pieces would be mostly Python's overhead.
_PIECE_BYTES = 64 << 20
# The CPU's conversion of a piece takes scratch, a copy of both lists, and a plan with tables for its scales.
_HOST_BYTES, _HOST_BYTES_A_SLOT, _HOST_BYTES_A_SCALE = 4 << 20, 16, 4 << 10
# The CPU is fastest between blocks of one size, so a stage has the destination's, up to this.
_MOST_BLOCK_TOKENS = 256


def prepare(batch: _Batch, arguments: Arguments, threads: "_Threads") -> Callable[[], None]:
    """What moves the batch. Nothing is written until that is called."""
    destination = sides.read(batch.sides[1])
    slots, origins = torch.frombuffer(batch.moves(), dtype=torch.int64).view(-1, 2).unbind(1)
    steps: list[_Step] = []
    # Zeros for a device need not pass through the host.
    is_staged = origins >= 0 if destination.device else torch.ones_like(origins, dtype=torch.bool)
    if is_staged.any():
        # Indexing by a mask would wake torch's threads, which then spin beside the CPU's kernels.
        steps.append(
            _conversion(
                batch, slots.masked_select(is_staged), origins.masked_select(is_staged), arguments, threads
            )
        )
    if not is_staged.all():
        steps.append((*zeroing(destination, _pieces(batch, batch.heads), slots.masked_select(~is_staged)), 0))

    # What a step takes only as it runs is held until then, so that it is known to be there.
    runs, on_the_device, on_the_host = zip(*steps, strict=True)
    held = [
        tensors[0].new_empty(max(on_the_device), dtype=torch.uint8)
        for tensors in batch.layer(0)[1]
        if tensors
    ]
    held.append(bytes(_HOST_BYTES + max(on_the_host)))

    def run() -> None:
        held.clear()
        for step in runs:
            step()

    return run


def _pieces(batch: _Batch, most_heads: int) -> list[Piece]:
    return [
        Piece(*layer, range(first, min(first + most_heads, batch.heads)))
        for layer in map(batch.layer, range(len(batch)))
        for first in range(0, batch.heads, most_heads)
    ]


def _conversion(batch: _Batch, slots: Any, origins: Any, arguments: Arguments, threads: "_Threads") -> _Step:
    """What fills `slots` from `origins`. All of a head's tokens are read before any is written."""
    source, destination = map(sides.read, batch.sides)
    source_cache, destination_cache, cast, backend = arguments
    request: dict[str, Any] = {"source_slots": origins}
    if source.device:
        origins, blocks = _in_blocks(origins, min(destination.block_size, _MOST_BLOCK_TOKENS, len(origins)))
        request = {"blocks": blocks}
    token_bytes = sum(place.channels.count for place in source.places) * max(
        source.element.size, destination.element.size
    )
    most_heads = -(-batch.heads // math.ceil(batch.heads * origins.numel() * token_bytes / _PIECE_BYTES))
    pieces = _pieces(batch, most_heads)
    # Two pieces are in pinned memory at a time.
    depth, stages = 1 if source.device and destination.device else 2, []

    if destination.device:
        stages.append(Stage(destination, depth, (1, most_heads, len(slots))))
        destinations = departures(stages[-1], pieces, slots)
        request |= {"destination_blocks": [0], "num_tokens": len(slots)}
    else:
        destinations = iter([destination_cache._layer(piece.layer) for piece in pieces])
        ids = _whole_blocks(slots, destination.block_size)
        request |= {"slots": slots} if ids is None else {"destination_blocks": ids, "num_tokens": len(slots)}
    if source.device:
        stages.append(Stage(source, depth, (len(origins), most_heads, origins.shape[1])))
        sources = arrivals(stages[-1], pieces, origins[:, None])
    else:
        sources = iter([source_cache._layer(piece.layer) for piece in pieces])

    rotary, rotary_dim = batch.rotary or (None, None)
    request |= {"rotary": rotary, "rotary_dim": rotary_dim, "backend": backend, "threads": threads}

    def options(piece: Piece) -> dict[str, Any]:
        heads = range(source.first_head + piece.heads.start, source.first_head + piece.heads.stop)
        scales = (
            piece.scales[heads.start : heads.stop] if source.device and piece.scales[1:] else piece.scales
        )
        return request | {
            "heads": None if source.device else heads,
            "destination_head": 0 if destination.device else destination.first_head + piece.heads.start,
            "cast": cast if cast is None or isinstance(cast, str) else type(cast)(*zip(*scales, strict=True)),
        }

    calls = [options(piece) for piece in pieces]

    def run() -> None:
        # Being strict also resumes `destinations` after its last piece, which sends that.
        for call, read, written in zip(calls, sources, destinations, strict=True):
            convert(read, written, **call)

    plan_bytes = _HOST_BYTES_A_SCALE * sum(1 + len(piece.scales) for piece in pieces)
    return run, max(stage.device_bytes for stage in stages), _HOST_BYTES_A_SLOT * len(slots) + plan_bytes


def _in_blocks(origins: Any, size: int) -> tuple[Any, Any]:
    """The slots of each block of a stage, and its blocks in token order. Those of zeros share one."""
    rows = torch.nn.functional.pad(origins, (0, -len(origins) % size), value=-1).view(-1, size)
    is_live = (rows >= 0).any(1)
    live, zeros = (rows.masked_select(mask[:, None]).view(-1, size) for mask in (is_live, ~is_live))
    return torch.cat([live, zeros[:1]]), torch.where(is_live, is_live.cumsum(0) - 1, len(live))


def _whole_blocks(slots: Any, size: int) -> Any:
    """The blocks that these slots fill in order, if they do. The CPU shares those among more threads."""
    if len(slots) % size:
        return None
    ids = slots[::size] // size
    return (
        ids
        if torch.equal(slots.view(-1, size), ids[:, None] * size + torch.arange(size, device="cpu"))
        else None
    )
