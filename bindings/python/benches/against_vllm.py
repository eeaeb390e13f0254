"""Races kvpack against vLLM's packer, writes and attention, torch, libxsmm, plain loops and the floor.

Run it in the environment of `scripts/install-vllm`, with the allocator that vLLM's workers have:

    LD_PRELOAD=libtcmalloc_minimal.so.4 python bindings/python/benches/against_vllm.py

Entrants take turns on one thread, each in its fastest variant, and must first write kvpack's bytes. vLLM's
attention is timed without its scheduler. libxsmm and the native loops are skipped unless they are built.
conda-forge's libxsmm 2 needs glibc 2.38, so on an older system run Python through its loader:

    cargo build --release -p kvpack-peers -p kvpack-c
    micromamba create -y -p target/xsmm -c conda-forge libxsmm=2.0 sysroot_linux-64=2.39
    glibc=target/xsmm/x86_64-conda-linux-gnu/sysroot/lib64
    $glibc/ld-linux-x86-64.so.2 --library-path $glibc --preload libtcmalloc_minimal.so.4 "$(which python)" \\
        bindings/python/benches/against_vllm.py --libxsmm target/xsmm/lib/libxsmm.so.2 --json > run.json
    jq -c 'del(.rows), .rows[]' run.json >> record.jsonl
    scripts/chart.py peers record.jsonl chart.svg
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

# vLLM logs to standard output, where the results go.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import peers
import sweep
import torch
import vllm
import vllm._custom_ops
from measure import MismatchError, cores, cpu_name, medians, seconds
from peers import BLOCK_SIZE, HEAD_DIM, HEADS, Run, UnavailableError, Ways, Work
from vllm.distributed.kv_transfer.kv_connector.utils import kv_postprocess_blksize_on_receive
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn

import attention
import kvpack
from kvpack.vllm import reshape_and_cache

LONG_BLOCKS = 144
# The blocks of a job in cache, and its repeats in a timed run: a prime, so that they never undo each other.
CACHED = {"hot": (1, 97), "warm": (12, 17)}
# The requests, the tokens of each, and how many times the rounds that a long run gets.
WRITES = {"write 1024 tokens": (1, 1024, 3), "write 1 token": (1, 1, 20), "decode step": (32, 1, 5)}
# The block sizes that vLLM takes unasked, on a GPU and on a CPU.
GPU_BLOCK, CPU_BLOCK = 16, 128
# Powers of two keep values that fp8 holds exact, where vLLM 0.32's truncation agrees with rounding.
SCALES = {"auto": (1.0, 1.0), "fp8_e4m3": (0.5, 2.0)}
# The layers that an entrant's ways are tried on, to find its fastest. They outgrow most CPUs' caches.
HEAT_LAYERS = 4

Row = dict[str, Any]
Entrants = dict[str, Callable[[], Ways]]


@dataclass
class Race:
    """One job, which every entrant does on one thread with a call for each layer."""

    case: str
    entrants: Entrants
    layers: list[torch.Tensor]
    draw: Callable[[], torch.Tensor]  # the blocks or slots of a run
    tokens: int
    more_rounds: int = 1
    repeats: int = 1  # inside one call
    view: Callable[[torch.Tensor], Any] = lambda layer: layer  # made outside the timed run
    heads: int = HEADS

    def run(self, rounds: int) -> Iterator[Row]:
        rounds *= self.more_rounds
        # All are checked first, since a timed run may leave nothing for a later check to change.
        offers: dict[str, Ways] = {}
        for name in self.entrants:
            try:
                offers[name] = self._checked(name)
            except UnavailableError as error:
                yield {"entrant": name, "skipped": str(error)}
        heat = partial(self._times, layers=HEAT_LAYERS, rounds=-(-rounds // 2))
        chosen = {name: peers.fastest(ways, heat) for name, ways in offers.items()}
        times = self._times({name: run for name, (_, run) in chosen.items()}, len(self.layers), rounds)
        moved = len(self.layers) * self.tokens * self.heads * 2 * HEAD_DIM * self.layers[0].element_size()
        for name, time in times.items():
            yield {"entrant": name, "way": chosen[name][0], "tokens": self.tokens, "bytes": moved} | {
                "us_a_layer": time / len(self.layers) * 1e6,
                "gb_per_s": moved / time / 1e9,
                "speedup": time / times["kvpack"],
            }

    def _times(self, runs: Ways, layers: int, rounds: int) -> dict[str, float]:
        views = [self.view(layer) for layer in self.layers[:layers]]

        def trial(run: Run) -> float:
            ids = self.draw()
            return seconds(lambda: [run(view, ids) for view in views]) / self.repeats

        return medians({name: partial(trial, run) for name, run in runs.items()}, rounds)

    def _checked(self, name: str) -> Ways:
        """The floor must invert the listed blocks, and the others must make the same change as kvpack."""
        ways, ids, before = self.entrants[name](), self.draw(), self.layers[0].view(torch.uint8)

        def result(run: Run) -> torch.Tensor:
            layer = self.layers[0].clone()
            try:
                run(self.view(layer), ids)
            except RuntimeError as error:
                if "Unsupported CPU attention configuration" in str(error):
                    raise UnavailableError("vLLM's op does not run this on this CPU") from error
                raise
            return layer.view(torch.uint8)

        (ours,) = self.entrants["kvpack"]().values()
        expected = before.index_put((ids,), ~before[ids]) if name == "floor" else result(ours)
        for way, run in ways.items():
            if not torch.equal(result(run), expected) or torch.equal(expected, before):
                raise MismatchError(f"{self.case}: {name} ({way}) wrote the wrong bytes")
        return ways


def only(way: str, run: Run) -> Callable[[], Ways]:
    return lambda: {way: run}


def cache(layers: int, blocks: int, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    """Layers of one allocation, as in vLLM, with every page touched."""
    return list(torch.randn(blocks, HEADS, BLOCK_SIZE, 2 * HEAD_DIM).to(dtype).repeat(layers, 1, 1, 1, 1))


def draw_blocks(blocks: int, count: int) -> torch.Tensor:
    return torch.randperm(blocks)[:count]


def draw_slots(blocks: int, requests: int, tokens: int) -> torch.Tensor:
    """The slots of each request's next tokens, which start anywhere if they do not fill blocks."""
    ids = draw_blocks(blocks, requests * -(-tokens // BLOCK_SIZE))
    slots = (ids[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).view(requests, -1)
    first = torch.randint(slots.shape[1] - tokens + 1, (requests, 1))
    return slots.gather(1, first + torch.arange(tokens)).flatten()


def in_blocks_of(tokens: int, layer: torch.Tensor) -> torch.Tensor:
    return layer.view(-1, HEADS, tokens, 2 * HEAD_DIM)


def packing(args: argparse.Namespace, layout: str) -> Iterator[Race]:
    def pack_in_vllm(layer: torch.Tensor, ids: torch.Tensor) -> None:
        CpuPlatform.pack_kv_cache(kv_cache=layer, indices=ids)

    def regroup_in_vllm(layer: torch.Tensor, ids: torch.Tensor) -> None:
        kv_postprocess_blksize_on_receive(layer, ids, CPU_BLOCK // GPU_BLOCK)
        pack_in_vllm(layer, ids)

    def regroup(layer: torch.Tensor, ids: torch.Tensor) -> None:
        fused = partial(kvpack.Cache.fused, order="head-major")
        kvpack.convert(fused(in_blocks_of(GPU_BLOCK, layer)), fused(layer, layout=layout), ids)

    def race(case: str, entrants: Entrants, block_size: int, count: int, more_rounds: int = 1) -> Race:
        views = [in_blocks_of(block_size, layer) for layer in layers]
        floor = partial(peers.floor_ways, args.loops, len(views), views[0][0].nbytes)
        draw = partial(draw_blocks, len(views[0]), count)
        return Race(case, entrants | {"floor": floor}, views, draw, count * block_size, more_rounds)

    layers, long = cache(args.layers, args.blocks), min(LONG_BLOCKS, args.blocks)
    packers: Entrants = {
        "vllm": only("pack_kv_cache", pack_in_vllm),
        "torch": partial(peers.torch_ways, layout),
        "libxsmm": partial(peers.libxsmm_ways, args.loops, args.libxsmm, layout, Work()),
        "kvpack": only("pack", partial(kvpack.pack, layout=layout)),
    }
    regroupers = {
        "vllm": only("kv_postprocess_blksize_on_receive, then pack_kv_cache", regroup_in_vllm),
        "kvpack": only("convert", regroup),
    }
    # vLLM's op writes `amx` without AMX, but its packer would not ask for it. A `Mock` would slow it down.
    with mock.patch.object(cpu_attn, "_get_attn_isa", lambda *_, **__: layout):  # noqa: PT008
        yield race("peers", packers, BLOCK_SIZE, long)
        yield race("peers, one block", packers, BLOCK_SIZE, 1, more_rounds=10)
        yield race("peers, 16 into 128", regroupers, CPU_BLOCK, long // 2)


def token_writes(args: argparse.Namespace, layout: str) -> Iterator[Race]:
    def halves(layer: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return layer.view(-1, HEADS, 2 * BLOCK_SIZE, HEAD_DIM).chunk(2, dim=2)

    def write(op: Callable[..., None], rows: Any, options: Any, caches: Any, slots: torch.Tensor) -> None:
        op(*rows, *caches, slots, *options)

    ops = {"vllm": torch.ops._C.cpu_attn_reshape_and_cache, "kvpack": reshape_and_cache}
    for cache_dtype, scales in SCALES.items():
        quantizes = cache_dtype != "auto"
        layers = cache(args.layers, args.blocks, torch.uint8 if quantizes else torch.bfloat16)
        for case, (requests, tokens, more_rounds) in WRITES.items():
            exact = torch.randint(-40, 40, (2, requests * tokens, HEADS, HEAD_DIM)).to(torch.float8_e4m3fn)
            rows = [half.bfloat16() * scale for half, scale in zip(exact, scales, strict=True)]
            entrants = {
                name: only("reshape_and_cache", partial(write, op, rows, (layout, *scales, cache_dtype)))
                for name, op in ops.items()
            }
            draw, name = partial(draw_slots, args.blocks, requests, tokens), case + ", to fp8" * quantizes
            yield Race(name, entrants, layers, draw, requests * tokens, more_rounds, view=halves)


def native_jobs(args: argparse.Namespace, layout: str) -> Iterator[Race]:
    """Those that are too short to call from Python one at a time, so both sides run in `benches/peers`."""
    loops, is_amx = peers.load(args.loops), layout == "amx"
    loops.plan.restype = c_void_p

    def plan(blocks: int, rows: int = 0) -> c_void_p:
        return c_void_p(loops.plan(is_amx, c_size_t(blocks), c_size_t(rows)))

    for workload, (blocks, repeats) in CACHED.items():
        for place, work in [("in place", Work(repeats)), ("out of place", Work(repeats, is_in_place=False))]:
            entrants: Entrants = {
                "libxsmm": partial(peers.libxsmm_ways, args.loops, args.libxsmm, layout, work),
                "kvpack": only("Plan", partial(work.run, partial(loops.pack, plan(blocks)))),
            }
            layers, draw = cache(1, blocks * (1 if work.is_in_place else 2)), partial(torch.randperm, blocks)
            yield Race(f"{workload}, {place}", entrants, layers, draw, blocks * BLOCK_SIZE, 5, repeats)

    def write(function: Callable[[object], object], layer: torch.Tensor, slots: torch.Tensor) -> None:
        function(peers.words(keys, values, slots, requests, layer, args.blocks))

    requests, _, more_rounds = WRITES["decode step"]
    keys, values = torch.randn(2, requests, HEADS, HEAD_DIM).bfloat16()
    entrants = {
        "loop": only("constant sizes", partial(write, partial(loops.write_plainly, is_amx))),
        "kvpack": only("Plan", partial(write, partial(loops.write_with_kvpack, plan(args.blocks, requests)))),
    }
    layers, draw = cache(args.layers, args.blocks), partial(draw_slots, args.blocks, requests, 1)
    yield Race("decode step, from Rust", entrants, layers, draw, requests, more_rounds)

    def transpose(with_kvpack: bool, blocks: torch.Tensor, _: torch.Tensor) -> None:
        loops.transpose(with_kvpack, c_size_t(blocks.shape[2]), c_size_t(1000), c_void_p(blocks.data_ptr()))

    entrants = {
        "fast_transpose": only("transpose_plane16", partial(transpose, False)),
        "kvpack": only("Plan", partial(transpose, True)),
    }
    for heads in (HEADS, 1) if layout == "vec" else ():
        layers, draw = [torch.randn(2, 2, heads, BLOCK_SIZE, HEAD_DIM).bfloat16()], partial(torch.arange, 1)
        yield Race(f"hot, {heads} split head(s)", entrants, layers, draw, BLOCK_SIZE, 5, 1000, heads=heads)


def call_overhead(layers: int, rounds: int) -> dict[str, float]:
    """Microseconds a tensor for calls that list no blocks: they make every check, and move nothing."""
    calls, tensors = 200, cache(layers, 2, torch.float16)
    arrays, no_blocks = [tensor.numpy() for tensor in tensors], torch.zeros(0, dtype=torch.int64)
    cases = {
        "one torch tensor, ids in a list": (partial(kvpack.pack, tensors[0], []), 1),
        "one torch tensor, ids in a tensor": (partial(kvpack.pack, tensors[0], no_blocks), 1),
        "a list of torch tensors": (partial(kvpack.pack, tensors, []), layers),
        "one NumPy array": (partial(kvpack.pack, arrays[0], []), 1),
        "a list of NumPy arrays": (partial(kvpack.pack, arrays, []), layers),
        "for scale: torch's __dlpack__ alone": (tensors[0].__dlpack__, 1),
    }

    def trial(call: Callable[[], object], count: int) -> float:
        return seconds(lambda: [call() for _ in range(calls)]) / calls / count * 1e6

    return medians({name: partial(trial, *case) for name, case in cases.items()}, rounds * 3)


def attention_rows(args: argparse.Namespace) -> Iterator[Row]:
    for step in attention.STEPS:
        for layout in ("vec", "amx"):
            yield from ({"case": str(step), "layout": layout, **row} for row in step.race(layout, args))


def packing_rows(args: argparse.Namespace) -> Iterator[Row]:
    for races in (packing, token_writes, native_jobs):
        for layout in ("vec", "amx"):
            try:
                for race in races(args, layout):
                    yield from ({"case": race.case, "layout": layout, **row} for row in race.run(args.rounds))
            except UnavailableError as error:
                yield {"case": races.__name__, "layout": layout, "entrant": "all", "skipped": str(error)}


RACES = {"packing": packing_rows, "attention": attention_rows, "sweep": sweep.rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=RACES, action="append", help="run just these races")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--blocks", type=int, default=160, help="in each layer: an even number, at least 32")
    parser.add_argument("--rounds", type=int, default=9, help="of the longest case; shorter ones get more")
    parser.add_argument("--without-tcmalloc", action="store_true", help="run although it slows vLLM down")
    parser.add_argument("--libxsmm", type=Path, default="libxsmm.so.2", help="libxsmm 2's shared library")
    parser.add_argument(
        "--loops", type=Path, default=peers.LOOPS, help="the library that benches/peers builds"
    )
    parser.add_argument("--libkvpack", type=Path, default=peers.LIBKVPACK, help="the library of bindings/c")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's random jobs")
    parser.add_argument(
        "--jobs", type=int, default=60, help="how many random jobs follow the sweep's fixed ones"
    )
    parser.add_argument("--match", default="", help="run just the sweep's jobs whose names contain this")
    parser.add_argument("--json", action="store_true", help="write the record to standard output")
    args = parser.parse_args()

    if args.blocks < 32 or args.blocks % 2:
        parser.error("--blocks must be an even number, and at least 32")
    tcmalloc = "libtcmalloc" in Path("/proc/self/maps").read_text()
    if not tcmalloc and not args.without_tcmalloc:
        parser.error("vLLM is at its best only with tcmalloc: set LD_PRELOAD=libtcmalloc_minimal.so.4")
    if (
        CpuPlatform.pack_kv_cache.__func__.__code__.co_filename
        != sys.modules[CpuPlatform.__module__].__file__
    ):
        parser.error("a plugin has replaced vLLM's pack_kv_cache")
    torch.set_num_threads(1)
    # A vLLM worker holds this permission too.
    kvpack.enable_backend("amx")

    show = partial(print, file=sys.stderr)
    record: Row = {"cpu": cpu_name(), "cores": cores(), "backend": kvpack.selected_backend().name}
    record |= {"vllm": vllm.__version__, "torch": torch.__version__, "tcmalloc": tcmalloc}
    record |= {"layers": args.layers, "blocks": args.blocks, "rounds": args.rounds, "seed": args.seed}
    show(", ".join(f"{key}: {value}" for key, value in record.items()))
    show(f"\n{'case':<50}{'layout':<8}{'entrant':<16}{'µs a layer':>11}{'GB/s':>8}{'kvpack over it':>16}")
    record["rows"] = []
    for row in (row for name in args.only or RACES for row in RACES[name](args)):
        record["rows"].append(row)
        figures = "{us_a_layer:>11.1f}{gb_per_s:>8.2f}{speedup:>15.2f}x  {way}"
        result = "skipped: {skipped}" if "skipped" in row else figures
        show(("{case:<50}{layout:<8}{entrant:<16}" + result).format(**row))
    record["overhead_us_a_tensor"] = call_overhead(args.layers, args.rounds)
    show("\nmicroseconds that a call adds for each tensor")
    for case, microseconds in record["overhead_us_a_tensor"].items():
        show(f"{case:<42}{microseconds:>12.2f}")
    for line in sweep.worst(record["rows"]):
        show(line)
    if args.json:
        print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
