"""The race of decode attention: kvpack from Python and C, vLLM's op and a read, with a call a layer."""

import argparse
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import peers
import torch
from measure import MismatchError, medians, seconds
from vllm.v1.attention.backends.cpu_attn import ops

import kvpack

# Attends to one layer, for some block tables.
Attend = Callable[[Any, torch.Tensor], None]
# Its name, its way, the layout that it reads, the view that it takes of a layer, and its call.
Entrant = tuple[str, str, str, Callable[[torch.Tensor], Any], Attend]
# The query, the output, the block tables, each request's length, and where its queries start.
Operands = tuple[torch.Tensor, ...]
# As a share of the output's own size. Rounding to bf16 alone costs 0.002.
TOLERANCE = 0.01
POOL_TOKENS = 10_240


class Buffer(ctypes.Structure):
    """A `kvpack_buffer`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("data", "bytes", "values", "values_bytes"))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Buffer":
        return cls(tensor.data_ptr(), tensor.nbytes)


@dataclass(frozen=True)
class Step:
    """One step of a batch of like requests. The defaults are Qwen3-0.6B's."""

    tokens: int = 9000
    requests: int = 1
    queries: int = 1  # of each request
    group: int = 2  # query heads for each KV head
    heads: int = 8
    dim: int = 128
    block_size: int = 64
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        changed = {name: value for name, value in vars(self).items() if value != getattr(Step, name)}
        return ", ".join(["attend", *(f"{name} {value}" for name, value in changed.items())]).replace(
            "torch.", ""
        )

    def race(self, layout: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
        layers, rounds = args.layers, args.rounds
        if self.dtype.itemsize == 1 and not torch.cpu._is_avx512_supported():
            yield {"entrant": "all", "skipped": "vLLM reads fp8 only with AVX-512"}
            return
        width = -(-self.tokens // self.block_size)
        blocks = max(POOL_TOKENS // self.block_size, self.requests * width)
        # Random numbers are a cache in any layout.
        layer = torch.randn(blocks, self.heads, self.block_size, 2 * self.dim).to(self.dtype)
        caches = list(layer.repeat(layers, 1, 1, 1, 1))
        model_dtype = torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype
        query = torch.randn(self.requests * self.queries, self.heads * self.group, self.dim).to(model_dtype)
        out = torch.empty_like(query)

        def draw() -> torch.Tensor:
            return torch.randperm(blocks, dtype=torch.int32)[: self.requests * width].view(-1, width)

        # Each turn's are written here, where C's batch points.
        tables = draw()

        def trial(attend: Attend, views: list[Any]) -> float:
            tables.copy_(draw())
            return seconds(lambda: [attend(view, tables) for view in views]) / layers

        lengths = torch.full((self.requests,), self.tokens, dtype=torch.int32)
        starts = torch.arange(self.requests + 1, dtype=torch.int32) * self.queries
        operands = query, out, tables, lengths, starts
        trials, errors, entrants = {}, {}, list(self._entrants(layout, operands))
        try:
            entrants += self._natives(layout, operands, blocks, args)
        except peers.UnavailableError as error:
            yield {"entrant": "c, floor", "skipped": str(error)}
        for entrant, way, read, view, attend in entrants:
            out.zero_()
            attend(view(layer), tables)
            if entrant != "floor":
                errors[entrant, way] = self._error(layer, read, tables[0], query, out)
            trials[entrant, way] = partial(trial, attend, [view(cache) for cache in caches])
        times = medians(trials, rounds * (1 if self.tokens * self.requests > 1000 else 5))
        read_bytes = self.requests * self.tokens * self.heads * 2 * self.dim * self.dtype.itemsize
        for entrant in dict.fromkeys(name for name, _ in times):
            time, way = min((time, way) for (name, way), time in times.items() if name == entrant)
            error = errors.get((entrant, way))
            yield {
                "entrant": entrant,
                "way": way if error is None else f"{way}, off by {error:.5f}",
                "error": error,
                "bytes": read_bytes,
            } | {
                "us_a_layer": time * 1e6,
                "gb_per_s": read_bytes / time / 1e9,
                "speedup": time / times["kvpack", "attend"],
            }

    def _natives(
        self, layout: str, operands: Operands, blocks: int, args: argparse.Namespace
    ) -> Iterator[Entrant]:
        c, read = peers.load_c(args.libkvpack), peers.load(args.loops).read_tiles
        query, out, tables, lengths, starts = operands
        batch = peers.c_struct("NPNPP", self.requests, tables, tables.shape[1], lengths, starts)
        one = torch.ones(1)
        scales = (one, one, 1) if self.dtype.itemsize == 1 else (0, 0, 0)
        options = peers.c_struct(
            "NIINNffNPPPNP", query.shape[1], peers.C_DTYPES[query.dtype], *[0] * 7, *scales, 0
        )
        sizes = blocks, self.heads, self.block_size, self.dim, self.dim
        # It is never freed.
        attention = ctypes.c_void_p()
        c.kvpack_attention_new(
            peers.c_format(self.dtype, layout, "head-major", sizes), options, ctypes.byref(attention)
        )
        queries, outputs = Buffer.of(query), Buffer.of(out)

        def attend(layer: Buffer, _: torch.Tensor) -> None:
            c.kvpack_attend(attention, queries, layer, batch, outputs)

        yield "c", "kvpack_attend", layout, Buffer.of, attend
        row, ids = 2 * self.dim * self.dtype.itemsize, ctypes.c_void_p(tables.data_ptr())
        tiles = peers.words(*tables.shape, self.heads, self.block_size * row, self.tokens * row)
        yield (
            "floor",
            "read",
            layout,
            lambda layer: ctypes.c_void_p(layer.data_ptr()),
            lambda layer, _: read(layer, ids, tiles),
        )

    def _entrants(self, layout: str, operands: Operands) -> Iterator[Entrant]:
        query, out, _, lengths, starts = operands
        is_fp8 = self.dtype.itemsize == 1
        cast, cache_dtype = (kvpack.Dequantize(), "fp8_e4m3") if is_fp8 else (None, "auto")

        def ours(cache: kvpack.Cache, tables: torch.Tensor) -> None:
            kvpack.attend(query, cache, tables, lengths, out=out, query_starts=starts, cast=cast)

        def theirs(schedule: torch.Tensor, halves: Any, tables: torch.Tensor) -> None:
            options = self.dim**-0.5, True, None, -1, tables, 0, schedule, None
            ops.cpu_attention_with_kv_cache(
                query, *halves, out, starts, lengths, *options, kv_cache_dtype=cache_dtype
            )

        def halves(layer: torch.Tensor) -> Any:
            layer = layer.view(torch.uint8) if is_fp8 else layer
            return layer.view(len(layer), self.heads, -1, self.dim).chunk(2, dim=2)

        yield "kvpack", "attend", layout, partial(kvpack.Cache.fused, order="head-major", layout=layout), ours
        # vLLM reads `amx` only with AMX, and only for a bf16 model.
        usual = kvpack.vllm_layout(query.dtype, self.dtype, block_size=self.block_size, key_dim=self.dim)
        isa = usual if layout == "amx" else "vec"
        for splits in (False, True):
            # It does this once for all the layers of a step, which is not timed.
            shape = self.requests, query.shape[1], self.heads, self.dim
            schedule = ops.cpu_attn_get_scheduler_metadata(
                *shape, lengths, query.dtype, starts, True, -1, isa, splits, kv_cache_dtype=cache_dtype
            )
            yield "vllm", f"{isa}{', split' * splits}", isa, halves, partial(theirs, schedule)

    def _error(
        self, layer: torch.Tensor, layout: str, table: torch.Tensor, query: torch.Tensor, out: torch.Tensor
    ) -> float:
        """Of the first request's last token, against f64."""
        plain = layer[table]
        kvpack.unpack(plain, range(len(plain)), layout=layout)
        keys, values = plain.double().transpose(0, 1).flatten(1, 2)[:, : self.tokens].chunk(2, dim=2)
        last = query[self.queries - 1].double().view(self.heads, self.group, self.dim)
        right = (last @ keys.mT * self.dim**-0.5).softmax(-1) @ values
        error = float((out[self.queries - 1].view_as(right) - right).norm() / right.norm())
        if not error < TOLERANCE:
            raise MismatchError(f"{self}: attention over {layout} is off by {error}")
        return error


STEPS = [
    *(
        Step(group=group, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
        for group in (2, 4, 8)
    ),
    *(Step(tokens=tokens) for tokens in (1, 10, 100, 1000)),
    *(
        Step(tokens=tokens, requests=requests)
        for tokens, requests in ((1, 64), (10, 64), (100, 64), (1000, 8))
    ),
    Step(queries=4),
    Step(queries=8, group=4),
    Step(group=1),
    Step(group=7, heads=4),
    *(Step(group=4, dim=dim) for dim in (64, 96, 256)),
    *(Step(group=4, block_size=block_size) for block_size in (32, 128)),
]
