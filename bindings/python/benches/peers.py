"""The other ways to pack a layer of Qwen3-0.6B's cache, and the memory floor.

An entrant offers several ways to do the job, because which is fastest depends on the CPU.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

LOOPS = Path(__file__).resolve().parents[3] / "target/release/libkvpack_peers.so"
LIBKVPACK = LOOPS.with_name("libkvpack.so")
HEADS, BLOCK_SIZE, HEAD_DIM = 8, 64, 128
# The columns in a panel of `amx`.
PANEL = 16
# As `kvpack.h` numbers them.
C_DTYPES = {torch.float16: 101, torch.bfloat16: 102, torch.float8_e4m3fn: 104}
C_NAMES = {"plain": 201, "vec": 202, "amx": 203, "fused": 301, "head-major": 401, "token-major": 402}

# Changes the listed blocks of a layer.
Run = Callable[[torch.Tensor, torch.Tensor], None]
Ways = dict[str, Run]


class UnavailableError(Exception):
    """An entrant cannot run here."""


def fastest(ways: Ways, race: Callable[[Ways], dict[str, float]]) -> tuple[str, Run]:
    """Each heat drops the slower half."""
    while len(ways) > 1:
        heat = race(ways)
        ways = {way: ways[way] for way in sorted(heat, key=heat.__getitem__)[: -(-len(ways) // 2)]}
    return next(iter(ways.items()))


def permuted(plain: torch.Tensor, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the keys and values of `[..., tokens, channels]`, with their axes in the packed order."""
    keys, values = plain.chunk(2, dim=-1)
    if layout == "vec":
        return keys.mT, values
    # A pair of channels moves as one element.
    keys = keys.view(torch.int32).unflatten(-2, (-1, PANEL)).mT
    return keys, values.unflatten(-1, (-1, PANEL)).unflatten(-3, (-1, 2)).movedim(-2, -4).mT


def torch_ways(layout: str) -> Ways:
    def destinations(layer: torch.Tensor) -> list[torch.Tensor]:
        halves = zip(layer.flatten(2).chunk(2, dim=2), permuted(layer, layout), strict=True)
        return [half.view(like.dtype).view(like.shape) for half, like in halves]

    def at_once(layer: torch.Tensor, ids: torch.Tensor) -> None:
        for to, half in zip(destinations(layer), permuted(layer.index_select(0, ids), layout), strict=True):
            to[ids] = half

    def by_block(layer: torch.Tensor, ids: torch.Tensor) -> None:
        scratch = torch.empty_like(layer[0])
        halves = list(zip(destinations(layer), permuted(scratch, layout), strict=True))
        for block in ids.tolist():
            scratch.copy_(layer[block])
            for to, half in halves:
                to[block].copy_(half)

    return {"all blocks at once": at_once, "a block at a time": by_block}


@cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"cannot load {path.name}: {str(error).rpartition(': ')[2]}") from error


def words(*fields: int | torch.Tensor) -> "ctypes.Array[c_size_t]":
    """One of the library's structs, whose fields are all addresses and counts."""
    return (c_size_t * len(fields))(*(each if isinstance(each, int) else each.data_ptr() for each in fields))


@cache
def load_c(path: Path) -> ctypes.CDLL:
    """The C library, whose constructors raise if they are refused."""
    library = load(path)
    library.kvpack_last_error.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            raise ValueError(library.kvpack_last_error().decode())

    library.kvpack_plan_new.restype = library.kvpack_attention_new.restype = check
    library.kvpack_backend_enable(b"amx")
    return library


def c_struct(types: str, *fields: float | torch.Tensor) -> "ctypes.Array[ctypes.c_char]":
    """A struct of `kvpack.h`, from the fields after its size. A tensor stands for its address."""
    values = (each.data_ptr() if isinstance(each, torch.Tensor) else each for each in fields)
    return ctypes.create_string_buffer(struct.pack(f"N{types}", struct.calcsize(f"N{types}"), *values))


def c_format(
    dtype: torch.dtype, layout: str, order: str, sizes: tuple[int, ...]
) -> "ctypes.Array[ctypes.c_char]":
    """A fused cache, from its blocks, heads, block size, key size and value size."""
    names = (C_NAMES[name] for name in (layout, "fused", order))
    return c_struct("4I14N", C_DTYPES[dtype], *names, *sizes, sizes[-1] == 0, *[0] * 8)


@dataclass(frozen=True)
class Work:
    """How a native loop packs the listed blocks: how often, and whether to the second half of the layer."""

    repeats: int = 1
    is_in_place: bool = True

    def run(self, function: Callable[[object], object], layer: torch.Tensor, ids: torch.Tensor) -> None:
        source, destination = (layer, layer) if self.is_in_place else layer.chunk(2)
        function(words(source, destination, len(source), ids, len(ids), self.repeats))


def floor_ways(loops: Path, layers: int, block_bytes: int) -> Ways:
    tune = load(loops).tune_touch
    tune.restype = c_bool
    if not tune(c_size_t(layers)):
        raise UnavailableError("too little memory to tune it")
    touch = load(loops).touch
    touch.argtypes = c_size_t, c_void_p, c_void_p, c_size_t
    return {"touch": lambda layer, ids: touch(block_bytes, layer.data_ptr(), ids.data_ptr(), ids.numel())}


# libxsmm 2's numbers for its unary operations and element types.
IDENTITY, NORM_TO_VNNI2, NORM_TO_NORMT = 1, 28, 29
F32, BF16 = 1, 2


class Shape(ctypes.Structure):
    """`n` runs of `m` elements, which start `ldi` elements apart in the input."""

    _fields_ = tuple((name, c_int) for name in ("m", "n", "ldi", "ldo", "input", "output", "compute"))


# A call's operation, element type and four sizes, then where it reads and writes, counted in bf16 elements.
Call = tuple[int, int, tuple[int, int, int, int], int, int]
ROW, HALF = 2 * HEAD_DIM, BLOCK_SIZE * HEAD_DIM


def copy(tokens: int, row: int, source: int, to: int) -> Call:
    """Gathers the keys or values of `tokens`, which lie `row` elements apart."""
    return IDENTITY, F32, (HEAD_DIM // 2, tokens, row // 2, HEAD_DIM // 2), source, to


def packing(layout: str, tokens: int) -> Iterator[Call]:
    for first in range(0, BLOCK_SIZE, tokens):
        values = first * ROW + HEAD_DIM
        if layout == "vec":
            yield NORM_TO_NORMT, BF16, (HEAD_DIM, tokens, ROW, BLOCK_SIZE), first * ROW, first
            yield copy(tokens, ROW, values, HALF + first * HEAD_DIM)
            continue
        for token in range(first, first + tokens, PANEL):
            yield NORM_TO_NORMT, F32, (HEAD_DIM // 2, PANEL, ROW // 2, PANEL), token * ROW, token * HEAD_DIM
        for channel in range(0, HEAD_DIM, PANEL):
            to = HALF + channel * BLOCK_SIZE + first * PANEL
            yield NORM_TO_VNNI2, BF16, (PANEL, tokens, ROW, PANEL), values + channel, to


def passes(layout: str, tokens: int, is_in_place: bool) -> Iterator[tuple[str, list[Call], list[Call]]]:
    """No transform works in place, so a tile goes into scratch in one pass, and comes back in another."""
    if not is_in_place:
        yield "pack", list(packing(layout, tokens)), []
    whole = [copy(tokens, HEAD_DIM, at, at) for at in range(0, 2 * HALF, tokens * HEAD_DIM)]
    yield "copy, then pack", whole, list(packing(layout, tokens))
    yield "pack, then copy", list(packing(layout, tokens)), whole
    if layout == "vec":
        # Once neighbouring tokens are paired, the keys take the faster transpose of 4-byte elements.
        there: list[Call] = []
        for first in range(0, BLOCK_SIZE, tokens):
            there.append(
                (NORM_TO_VNNI2, BF16, (HEAD_DIM, tokens, ROW, HEAD_DIM), first * ROW, first * HEAD_DIM)
            )
            there.append(copy(tokens, ROW, first * ROW + HEAD_DIM, HALF + first * HEAD_DIM))
        sizes = tokens, BLOCK_SIZE // 2, HEAD_DIM, BLOCK_SIZE // 2
        back = [(NORM_TO_NORMT, F32, sizes, 2 * at, at * BLOCK_SIZE) for at in range(0, HEAD_DIM, tokens)]
        yield "pair, then transpose", there, back + whole[len(whole) // 2 :]


def libxsmm_ways(loops: Path, library: Path, layout: str, work: Work) -> Ways:
    dispatch = getattr(load(library), "libxsmm_dispatch_meltw_unary", None)
    if dispatch is None or not hasattr(load(library), "libxsmm_create_meltw_unary_shape"):
        raise UnavailableError(f"{library.name} is not libxsmm 2")
    dispatch.restype = c_size_t

    def kernel(operation: int, dtype: int, sizes: tuple[int, ...]) -> int:
        if address := dispatch(operation, Shape(*sizes, dtype, dtype, dtype), 0):
            return address
        raise UnavailableError("it has no kernel for this CPU")

    ways: Ways = {}
    for tokens in (16, 32, 64):
        for name, there, back in passes(layout, tokens, work.is_in_place):
            steps = [
                (kernel(operation, dtype, sizes), 2 * (reads + source), 2 * (writes + to))
                for calls, reads, writes in [(there, 0, 2 * HALF if back else 0), (back, 2 * HALF, 0)]
                for operation, dtype, sizes, source, to in calls
            ]
            table = (c_size_t * 3 * len(steps))(*steps)
            for prefetch in (False, True):
                run = partial(work.run, partial(load(loops).transform, table, c_size_t(len(steps)), prefetch))
                ways[f"{name}, {tokens} rows a call{', prefetching' * prefetch}"] = run
    return ways
