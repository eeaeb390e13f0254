"""The sweep: random jobs on real models' shapes, through Rust, C and Python, each beside a plain loop.

Twelve fixed jobs are followed by random ones of 1 to 100,000 tokens, named by feature, model, layout, block
size and tokens. The loop reads tables of offsets, and uses `memcpy` where bytes keep their order. All must
write its bytes. A turn is one call for all layers, on fresh blocks or slots of a cache that outgrows the
CPU's. The default run takes about two minutes and 5 GiB, and ends with the ten worst jobs.
"""

import argparse
import ctypes
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import addressof, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import peers
import torch
from measure import MismatchError, medians, seconds

import kvpack

# Layers, KV heads, and the sizes of a key and a value.
MODELS = {
    "qwen3-0.6b": (28, 8, 128, 128),
    "llama-1b": (16, 8, 64, 64),
    "qwen2.5-7b": (28, 4, 128, 128),
    "llama-70b": (80, 8, 128, 128),
    "gemma2": (42, 8, 256, 256),
    "phi3": (32, 32, 96, 96),
    "mha": (80, 40, 128, 128),
    "deepseek": (61, 1, 576, 0),
}
# In bytes: the most for a side, the least for a cache to be cold, and the most for a job of several layers.
ARENA, COLD, JOB = 1280 << 20, 384 << 20, 256 << 20
# The kinds of request, the casts and the rotary order, as `kvpack.h` numbers them.
BLOCKS, MAPPED, SLOTS, SLOTS_TO_BLOCKS, SLOTS_TO_SLOTS = 701, 702, 703, 705, 706
ROUNDS, QUANTIZES, DEQUANTIZES, INTERLEAVES = 501, 502, 503, 801
FP8, SCALE = torch.float8_e4m3fn, 0.03

Row = dict[str, Any]
# The destination's blocks or slots, the source's blocks, and the source's slots.
Lists = list[torch.Tensor]


@dataclass(frozen=True)
class Feature:
    """A way from the `source`, which is plain unless it is the job's "cache", to the `destination`."""

    kind: int = MAPPED
    source: str = "plain"
    destination: str = "cache"
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.bfloat16, torch.bfloat16)
    is_in_place: bool = False
    by_head: bool = False  # each head of each layer has its own scales


QUANTIZE = Feature(dtypes=(torch.bfloat16, FP8))
# Casts from 8 bits have the plans that cost most to make.
DEQUANTIZE = Feature(dtypes=(FP8, torch.bfloat16), by_head=True)
FEATURES = {
    "pack": Feature(BLOCKS, is_in_place=True),
    "unpack": Feature(BLOCKS, "cache", "plain", is_in_place=True),
    "copy": Feature(),
    "token-major": Feature(source="token-major"),
    "regroup": Feature(source="other blocks"),
    "regroup-in-place": Feature(BLOCKS, "other blocks", is_in_place=True),
    "heads": Feature(),
    "rotary": Feature(),
    "round": Feature(dtypes=(torch.float16, torch.bfloat16)),
    "fp8": QUANTIZE,
    "fp8-by-head": replace(QUANTIZE, by_head=True),
    "from-fp8": DEQUANTIZE,
    "write": Feature(SLOTS, "rows"),
    "chunk": Feature(SLOTS, "rows"),
    "chunk-to-fp8": replace(QUANTIZE, kind=SLOTS, source="rows", by_head=True),
    "chunk-same-length": replace(DEQUANTIZE, kind=SLOTS, source="rows"),
    "chunk-new-length": replace(DEQUANTIZE, kind=SLOTS, source="rows"),
    "read": Feature(SLOTS_TO_BLOCKS, "cache", "rows"),
    "move": Feature(SLOTS_TO_SLOTS, "cache", is_in_place=True),
    "fork": Feature(MAPPED, "cache", is_in_place=True),
}


@dataclass(frozen=True)
class Job:
    feature: str
    model: str
    layout: str
    block_size: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.feature}/{self.model}/{self.layout}/b{self.block_size}/t{self.tokens}"

    @property
    def other_block_size(self) -> int:
        return self.block_size if "regroup" not in self.feature else 64 if self.block_size == 16 else 16

    @property
    def largest_block(self) -> int:
        return max(self.block_size, self.other_block_size)

    @property
    def token_bytes(self) -> int:
        _, heads, key_dim, value_dim = MODELS[self.model]
        return heads * (key_dim + value_dim) * 2


FIXED = [
    *(
        Job(feature, "llama-70b", layout, 64, 64)
        for layout in ("vec", "amx", "plain")
        for feature in ("write", "read", "move")
    ),
    Job("fork", "qwen3-0.6b", "plain", 1, 10_000),
    *(Job(feature, "mha", "vec", 64, 16) for feature in ("chunk-new-length", "chunk-same-length")),
]


def draw_job(rng: random.Random) -> Job:
    feature = rng.choice(list(FEATURES))
    packs = feature in ("pack", "unpack")
    # A latent cache has one head, is always plain, rotates only through a view, and regroups without moving.
    takes_latent = not packs and feature not in ("heads", "rotary", "regroup-in-place")
    model = rng.choice([name for name, shape in MODELS.items() if shape[3] or takes_latent])
    layout = rng.choice(["vec", "amx"] + ["plain"] * (not packs)) if MODELS[model][3] else "plain"
    block_size = rng.choice([16, 32, 64, 128] + [1] * (layout == "plain"))
    job = Job(feature, model, layout, block_size, round(10 ** rng.uniform(0, 5)))
    tokens = min(job.tokens, ARENA // job.token_bytes // 2 - 1024)
    unit = job.largest_block if FEATURES[feature].kind in (BLOCKS, MAPPED) else 1
    return replace(job, tokens=-(-tokens // unit) * unit)


class Side:
    """The layers of a source or a destination, one after another."""

    def __init__(
        self, job: Job, index: int, memory: torch.Tensor, layers: int, slots: int, rows: int
    ) -> None:
        feature, (_, heads, key_dim, self.value_dim) = FEATURES[job.feature], MODELS[job.model]
        form, dtype = (feature.source, feature.destination)[index], feature.dtypes[index]
        self.heads = heads // 2 if job.feature == "heads" and index else heads
        self.block_size = {"rows": rows, "other blocks": job.other_block_size}.get(form, job.block_size)
        self.blocks = 1 if form == "rows" else slots // self.block_size
        self.layout = job.layout if form == "cache" else "plain"
        self.order = "token-major" if form in ("rows", "token-major") and self.value_dim else "head-major"
        axes = (self.heads, self.block_size)[:: 1 if self.order == "head-major" else -1]
        shape = layers, self.blocks, *axes[not self.value_dim :], key_dim + self.value_dim
        self.layers = memory.view(dtype)[: math.prod(shape)].view(shape)
        assert all(layer.data_ptr() % 64 == 0 for layer in self.layers)
        sizes = self.blocks, self.heads, self.block_size, key_dim, self.value_dim
        self.format = peers.c_format(dtype, self.layout, self.order, sizes)

    def cache(self, rows: int | None = None) -> kvpack.Cache:
        layers = list(self.layers[:, :, :rows])
        if not self.value_dim:
            return kvpack.Cache.latent(layers)
        return kvpack.Cache.fused(layers, order=self.order, layout=self.layout)


class Race:
    """One job. A turn covers all its layers with one call from Python, whoever takes it."""

    def __init__(self, job: Job, args: argparse.Namespace, arenas: list[torch.Tensor]) -> None:
        self.job, self.args, self.arenas, self.feature = job, args, arenas, FEATURES[job.feature]
        self.layers = min(max(JOB // (job.tokens * job.token_bytes), 1), MODELS[job.model][0])
        self.bytes = self.layers * job.tokens * job.token_bytes // (2 if job.feature == "heads" else 1)
        # Short jobs are noisy, and long ones slow. A length that changes must stay near the job's.
        is_new = job.feature == "chunk-new-length"
        most = args.rounds * (1 if is_new else 5)
        self.rounds = min(max(args.rounds * (64 << 20) // self.bytes, -(-args.rounds // 3)), most)
        # One length for the check, one for warming up, and one for each round.
        first = max(job.tokens - self.rounds // 2 - 2, 1)
        self.lengths = [first + turn if is_new else job.tokens for turn in range(self.rounds + 2)]
        slots = max(COLD // (self.layers * job.token_bytes), 2 * self.lengths[-1] + 256) // 128 * 128
        self.source, self.destination = self.sides = [
            Side(job, index, arenas[index or self.feature.is_in_place], self.layers, slots, self.lengths[-1])
            for index in (0, 1)
        ]
        self.plans = self.layers if self.feature.by_head else 1
        self.scales = torch.full((self.layers, 2, self.source.heads), SCALE)
        if self.feature.by_head:
            self.scales.uniform_(0.01, 0.1)
        self.rng = np.random.default_rng(args.seed)

    def draw(self, tokens: int) -> Lists:
        def pick(among: int, count: int) -> torch.Tensor:
            return torch.from_numpy(self.rng.choice(among, count, replace=False))

        (source, to), size, kind, none = self.sides, self.job.block_size, self.feature.kind, torch.arange(0)
        if kind == BLOCKS:
            return [pick(min(source.blocks, to.blocks), tokens // self.job.largest_block), none, none]
        if self.job.feature == "fork":
            return [*pick(to.blocks, 2 * tokens // size).chunk(2), none]
        if kind == MAPPED:
            return [pick(to.blocks, tokens // size), pick(source.blocks, tokens // source.block_size), none]
        if kind == SLOTS_TO_BLOCKS:
            return [torch.arange(1), none, pick(source.blocks * size, tokens)]
        if "chunk" in self.job.feature:
            slots = (pick(to.blocks, tokens // size + 2)[:, None] * size + torch.arange(size)).flatten()
            return [slots[self.rng.integers(size) :][:tokens], none, none]
        slots = pick(to.blocks * size, 2 * tokens)
        return [slots[:tokens], none, slots[tokens:] if kind == SLOTS_TO_SLOTS else none]

    def python(self) -> Callable[[Lists], Callable[[], object]]:
        job, kind, options = self.job, self.feature.kind, dict[str, Any]()
        if job.feature in ("pack", "unpack"):
            function, layers = getattr(kvpack, job.feature), list(self.source.layers)
            return lambda lists: partial(function, layers, lists[0], layout=job.layout)
        if FP8 in self.feature.dtypes:
            cast = kvpack.Quantize if self.feature.dtypes[1] == FP8 else kvpack.Dequantize
            options["cast"] = cast(*(self.scales.unbind(1) if self.feature.by_head else [SCALE]))
        options |= {
            "round": {"cast": "round"},
            "rotary": {"rotary": "to-interleaved"},
            "heads": {"heads": range(self.source.heads - self.destination.heads, self.source.heads)},
        }.get(job.feature, {})
        first = {BLOCKS: "blocks", SLOTS: "slots", SLOTS_TO_SLOTS: "slots"}.get(kind, "destination_blocks")
        source, destination = self.source.cache(), self.destination.cache()

        def call(lists: Lists) -> Callable[[], object]:
            named = zip((first, "blocks", "source_slots"), lists, strict=True)
            ids = {name: each for name, each in named if len(each)}
            rows = self.source.cache(len(lists[0])) if job.feature == "chunk-new-length" else source
            return partial(kvpack.convert, rows, destination, **ids, **options)

        return call

    def natives(self, stack: ExitStack) -> dict[str, Callable[[Lists], Callable[[], object]]]:
        """These keep one plan for the longest chunk, as an engine would, and list fewer slots."""
        loops, c, sides = peers.load(self.args.loops), peers.load_c(self.args.libkvpack), self.sides
        heads = peers.words(self.source.heads - self.destination.heads, self.source.heads)
        from_, to = self.feature.dtypes
        cast = QUANTIZES if to == FP8 else {FP8: DEQUANTIZES, torch.float16: ROUNDS}.get(from_, 0)
        rotary, plans = INTERLEAVES * (self.job.feature == "rotary"), (c_void_p * self.plans)()
        for index, scales in enumerate(self.scales[: self.plans]):
            by_head = (*scales, self.source.heads) if self.feature.by_head else (0, 0, 0)
            scale = SCALE * (cast == QUANTIZES and not self.feature.by_head)
            fields = addressof(heads), 0, cast, scale, scale, 0, 0, *by_head, rotary, 0
            options, plan = peers.c_struct("PNIffIPPPNIN", *fields), c_void_p()
            c.kvpack_plan_new(*(side.format for side in sides), options, ctypes.byref(plan))
            stack.callback(c.kvpack_plan_free, plan)
            plans[index] = plan
        functions = c.kvpack_job_new, c.kvpack_job_add, c.kvpack_job_add_in_place, c.kvpack_job_finish
        spec = peers.words(
            *(addressof(side.format) for side in sides),
            *(side.layers for side in sides),
            *(side.layers[0].nbytes for side in sides),
            *(self.layers, rotary, self.scales, self.plans, self.feature.by_head, addressof(plans)),
            *(c_size_t.from_buffer(function).value for function in functions),
        )
        # The spec holds only their address.
        self.c_plans = plans
        loops.prepare.restype = c_void_p
        prepared = c_void_p(loops.prepare(spec))
        stack.callback(loops.release, prepared)

        def call(function: Callable[..., object], lists: Lists) -> Callable[[], object]:
            ids, blocks, slots = ((each, len(each)) for each in lists)
            request = peers.c_struct("IPNPNPPPPN", self.feature.kind, *ids, *blocks, 0, 0, 0, *slots)
            return partial(function, spec, prepared, request)

        return {name: partial(call, loops[f"through_{name}"]) for name in ("loop", "rust", "c")}

    def rows(self) -> Iterator[Row]:
        with ExitStack() as stack:
            entrants = self.natives(stack) | {"python": self.python()}
            # The source's arena is never written. Shifted to differ from any copy, it resets the destination.
            size = self.destination.layers.nbytes // 8
            written, expected = (arena.view(torch.int64)[:size] for arena in self.arenas[1:])
            before = self.arenas[0].view(torch.int64)[1 : size + 1]
            lists = self.draw(self.lengths[0])
            for name, entrant in entrants.items():
                written.copy_(before)
                entrant(lists)()
                if name == "loop":
                    expected.copy_(written)
                if torch.equal(written, before) if name == "loop" else not torch.equal(written, expected):
                    raise MismatchError(f"{self.job}: {name} wrote the wrong bytes")

            def trial(name: str, lengths: Iterator[int]) -> float:
                lists = self.draw(next(lengths))
                return seconds(entrants[name](lists))

            trials = {name: partial(trial, name, iter(self.lengths[1:])) for name in entrants}
            times = medians(trials, self.rounds)
        for name, time in times.items():
            yield {
                "entrant": name,
                "way": f"{self.layers} layers, {time / times['loop']:.2f} times the loop",
                "layers": self.layers,
                "tokens": self.job.tokens,
                "bytes": self.bytes,
                "us_a_layer": time / self.layers * 1e6,
                "gb_per_s": self.bytes / time / 1e9,
                "speedup": time / times["rust"],
                "times_the_loop": time / times["loop"],
            }


def rows(args: argparse.Namespace) -> Iterator[Row]:
    rng = random.Random(args.seed)
    jobs = [job for job in FIXED + [draw_job(rng) for _ in range(args.jobs)] if args.match in str(job)]
    # The period is prime, so that no two tiles are alike. These bits are finite as f16 too.
    period = 1_000_003
    source = torch.randn(period).bfloat16().repeat(ARENA // 2 // period + 1)[: ARENA // 2]
    arenas = [source, torch.empty_like(source), torch.empty_like(source)]
    try:
        for job in jobs:
            yield from (
                {"case": str(job), "layout": job.layout, **row} for row in Race(job, args, arenas).rows()
            )
    except peers.UnavailableError as error:
        yield {"case": "sweep", "layout": "all", "entrant": "all", "skipped": str(error)}


def worst(rows: list[Row]) -> Iterator[str]:
    """Ten jobs, each through its slowest interface, so that one slow job does not take three lines."""
    timed = [row for row in rows if "times_the_loop" in row and row["entrant"] != "loop"]
    slowest: dict[str, Row] = {}
    for row in sorted(timed, key=lambda row: -row["times_the_loop"]):
        slowest.setdefault(row["case"], row)
    if slowest:
        yield f"\n{'the worst ten':<50}{'through':<8}{'kvpack, µs':>14}{'the loop, µs':>14}{'ratio':>8}"
    for row in list(slowest.values())[:10]:
        time, ratio = row["us_a_layer"] * row["layers"], row["times_the_loop"]
        yield f"{row['case']:<50}{row['entrant']:<8}{time:>14,.1f}{time / ratio:>14,.1f}{ratio:>8.2f}"
