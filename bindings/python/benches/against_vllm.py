"""Times kvpack against vLLM's own packer and token writes, torch, libxsmm and the memory floor.

Run it in the environment of `scripts/install-vllm`, with the allocator that vLLM's workers have:

    LD_PRELOAD=libtcmalloc_minimal.so.4 python bindings/python/benches/against_vllm.py

docs/cli.md says how to set up libxsmm and the floor, which are otherwise skipped.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

# vLLM logs to standard output, where the results go.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import peers
import torch
import vllm
import vllm._custom_ops
from measure import MismatchError, cores, cpu_name, medians, seconds
from peers import BLOCK_SIZE, HEAD_DIM, HEADS, Run, UnavailableError, Ways
from vllm.distributed.kv_transfer.kv_connector.utils import kv_postprocess_blksize_on_receive
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn

import kvpack
from kvpack.vllm import reshape_and_cache

LAYOUTS = ("vec", "amx")
# Blocks in a request, and how many times the rounds that a long run gets.
WORKLOADS = {"long": (144, 1), "medium": (16, 3), "short": (1, 10)}
# The requests, the tokens of each, and the rounds likewise.
WRITES = {
    "write 1024 tokens": (1, 1024, 3),
    "write 1 token": (1, 1, 20),
    "write 32 requests' tokens": (32, 1, 5),
}
# The block sizes that vLLM takes unasked, on a GPU and on a CPU.
DEFAULT_BLOCKS = 16, 128
# Powers of two keep values that fp8 holds exact, where vLLM 0.32's truncation agrees with rounding.
SCALES = {"auto": (1.0, 1.0), "fp8_e4m3": (0.5, 2.0)}
# The layers that an entrant's ways are tried on, to find its fastest. They outgrow most CPUs' caches.
HEAT_LAYERS = 4
UNSUPPORTED = "vLLM's op does not run this on this CPU"

Row = dict[str, Any]
Entrants = dict[str, Callable[[], Ways]]
raw_op = torch.ops._C.cpu_attn_reshape_and_cache


@dataclass(frozen=True)
class Setup:
    layers: int
    blocks: int
    rounds: int
    threads: int

    def cache(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """Layers of one allocation, as in vLLM, with every page touched."""
        layer = torch.randn(self.blocks, HEADS, BLOCK_SIZE, 2 * HEAD_DIM).to(dtype)
        return list(layer.repeat(self.layers, 1, 1, 1, 1))

    def draw_blocks(self, count: int) -> torch.Tensor:
        return torch.randperm(self.blocks)[:count]

    def draw_slots(self, requests: int, tokens: int) -> torch.Tensor:
        """The slots of each request's next tokens, which start anywhere if they do not fill blocks."""
        blocks = self.draw_blocks(requests * -(-tokens // BLOCK_SIZE))
        slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).view(requests, -1)
        first = torch.randint(slots.shape[1] - tokens + 1, (requests, 1))
        return slots.gather(1, first + torch.arange(tokens)).flatten()


def halves(layer: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return layer.view(-1, HEADS, 2 * BLOCK_SIZE, HEAD_DIM).chunk(2, dim=2)


def supported(run: Callable[[Any, torch.Tensor], None], layer: Any, ids: torch.Tensor) -> bool:
    """Runs it, unless vLLM's op refuses."""
    try:
        run(layer, ids)
    except RuntimeError as error:
        if "Unsupported CPU attention configuration" not in str(error):
            raise
        return False
    return True


def race(runs: Ways, layers: list[Any], draw: Callable[[], torch.Tensor], rounds: int) -> dict[str, float]:
    """The median seconds that each takes for all the layers, one call for each."""

    def trial(run: Run) -> float:
        ids = draw()
        return seconds(lambda: [run(layer, ids) for layer in layers])

    return medians({name: partial(trial, run) for name, run in runs.items()}, rounds)


def compare(
    runs: dict[str, Callable[[Any, torch.Tensor], None]],
    layers: list[torch.Tensor],
    draw: Callable[[], torch.Tensor],
    rounds: int,
    view: Callable[[torch.Tensor], Any] = lambda layer: layer,
) -> Row:
    """Checks that vLLM and kvpack write the same bytes, then times each on every layer in turn."""
    ids = draw()
    results = {name: layers[0].clone() for name in runs}
    if not supported(runs["vllm"], view(results["vllm"]), ids):
        return {"skipped": UNSUPPORTED}
    runs["kvpack"](view(results["kvpack"]), ids)
    before, theirs, ours = (tensor.view(torch.uint8) for tensor in (layers[0], *results.values()))
    if not torch.equal(ours, theirs) or torch.equal(ours, before):
        raise MismatchError("kvpack and vLLM did not make the same change")

    times = race(runs, [view(layer) for layer in layers], draw, rounds)
    return {
        "vllm_us_a_layer": times["vllm"] / len(layers) * 1e6,
        "kvpack_us_a_layer": times["kvpack"] / len(layers) * 1e6,
        "speedup": times["vllm"] / times["kvpack"],
    }


@contextmanager
def packers(layout: str, threads: int | str) -> Iterator[Ways]:
    # vLLM's op writes `amx` without AMX, but its packer would not ask for it. A `Mock` would slow it down.
    with mock.patch.object(cpu_attn, "_get_attn_isa", lambda *_, **__: layout):  # noqa: PT008
        yield {
            "vllm": lambda layer, ids: CpuPlatform.pack_kv_cache(kv_cache=layer, indices=ids),
            "kvpack": lambda layer, ids: kvpack.pack(layer, ids, layout=layout, threads=threads),
        }


def packing(setup: Setup, layout: str) -> Iterator[Row]:
    layers = setup.cache(torch.bfloat16)
    speedups = []
    with packers(layout, 1 if setup.threads == 1 else "openmp") as runs:
        for workload, (blocks, more) in WORKLOADS.items():
            blocks = min(blocks, setup.blocks)
            row = compare(runs, layers, partial(setup.draw_blocks, blocks), setup.rounds * more)
            speedups.append(row.get("speedup"))
            yield {"case": f"pack, {workload}", "layout": layout, "blocks": blocks, **row}
    if all(speedups):
        yield {
            "case": "pack, geometric mean",
            "layout": layout,
            "speedup": statistics.geometric_mean(speedups),
        }


def checked(name: str, ways: Ways, layer: torch.Tensor, ids: torch.Tensor, ours: Run) -> Ways:
    """The floor must invert the listed blocks, and the others must pack them to the same bytes as kvpack."""
    expected = layer.clone()
    if name == "floor":
        expected.view(torch.int16)[ids] ^= -1
    else:
        ours(expected, ids)
    for way, run in ways.items():
        found = layer.clone()
        if not supported(run, found, ids):
            raise UnavailableError(UNSUPPORTED)
        if not torch.equal(found.view(torch.int64), expected.view(torch.int64)):
            raise MismatchError(f"{name} ({way}) wrote the wrong bytes")
    return ways


def race_peers(
    entrants: Entrants, layers: list[torch.Tensor], blocks: int, rounds: int, loops: Path
) -> Iterator[Row]:
    """Every entrant's fastest way and the floor, in one race on one thread."""
    block = layers[0][0]
    entrants = entrants | {"floor": partial(peers.floor_ways, loops, len(layers), block.nbytes)}
    (ours,) = entrants["kvpack"]().values()

    def draw() -> torch.Tensor:
        return torch.randperm(len(layers[0]))[:blocks]

    rows: dict[str, Row] = {name: {"entrant": name} for name in entrants}
    runs: Ways = {}
    for name, offer in entrants.items():
        try:
            ways = checked(name, offer(), layers[0], draw(), ours)
        except UnavailableError as error:
            rows[name]["skipped"] = str(error)
            if error.__cause__:
                print(error.__cause__, file=sys.stderr)
            continue
        heat = partial(race, layers=layers[:HEAT_LAYERS], draw=draw, rounds=-(-rounds // 2))
        rows[name]["way"], runs[name] = peers.fastest(ways, heat)
    times, moved = race(runs, layers, draw, rounds), len(layers) * blocks * block.nbytes
    for name, time in times.items():
        rows[name] |= {"tokens": blocks * block.shape[1], "bytes": moved}
        rows[name] |= {"gb_per_s": moved / time / 1e9, "speedup": time / times["kvpack"]}
    yield from rows.values()


def against_peers(setup: Setup, layout: str, loops: Path, libxsmm: Path) -> Iterator[Row]:
    layers = setup.cache(torch.bfloat16)
    long = min(WORKLOADS["long"][0], setup.blocks)
    with packers(layout, 1) as packer:
        packing: Entrants = {
            "vllm": lambda: {"pack_kv_cache": packer["vllm"]},
            "torch": partial(peers.torch_ways, layout),
            "libxsmm": partial(peers.libxsmm_ways, loops, libxsmm, layout, peers.Work()),
            "kvpack": lambda: {"pack": packer["kvpack"]},
        }

        def regroup_in_vllm(layer: torch.Tensor, ids: torch.Tensor) -> None:
            kv_postprocess_blksize_on_receive(layer, ids, DEFAULT_BLOCKS[1] // DEFAULT_BLOCKS[0])
            packer["vllm"](layer, ids)

        def regroup(layer: torch.Tensor, ids: torch.Tensor) -> None:
            fused = partial(kvpack.Cache.fused, order="head-major")
            kvpack.convert(fused(in_blocks_of(DEFAULT_BLOCKS[0], layer)), fused(layer, layout=layout), ids)

        regrouping: Entrants = {
            "vllm": lambda: {"kv_postprocess_blksize_on_receive, then pack_kv_cache": regroup_in_vllm},
            "kvpack": lambda: {"convert": regroup},
        }
        large = [in_blocks_of(DEFAULT_BLOCKS[1], layer) for layer in layers]
        for case, race_arguments in {
            "peers": (packing, layers, long, setup.rounds),
            "peers, one block": (packing, layers, 1, setup.rounds * WORKLOADS["short"][1]),
            "peers, 16 into 128": (regrouping, large, long // 2, setup.rounds),
        }.items():
            yield from ({"case": case, "layout": layout, **row} for row in race_peers(*race_arguments, loops))


def in_blocks_of(tokens: int, layer: torch.Tensor) -> torch.Tensor:
    return layer.view(-1, HEADS, tokens, 2 * HEAD_DIM)


def write(op: Callable[..., None], rows: Any, options: Any, caches: Any, slots: torch.Tensor) -> None:
    op(*rows, *caches, slots, *options)


def token_writes(setup: Setup, layout: str) -> Iterator[Row]:
    for cache_dtype, scales in SCALES.items():
        quantizing = cache_dtype != "auto"
        layers = setup.cache(torch.uint8 if quantizing else torch.bfloat16)
        for case, (requests, tokens, more) in WRITES.items():
            requests, tokens = min(requests, setup.blocks), min(tokens, setup.blocks * BLOCK_SIZE)
            exact = (
                torch.randint(-40, 40, (2, requests * tokens, HEADS, HEAD_DIM))
                .float()
                .to(torch.float8_e4m3fn)
            )
            rows = [half.bfloat16() * scale for half, scale in zip(exact, scales, strict=True)]
            runs = {
                name: partial(write, op, rows, (layout, *scales, cache_dtype))
                for name, op in [("vllm", raw_op), ("kvpack", reshape_and_cache)]
            }
            row = compare(
                runs, layers, partial(setup.draw_slots, requests, tokens), setup.rounds * more, halves
            )
            yield {"case": case + ", bf16 to fp8" * quantizing, "layout": layout, **row}


def call_overhead(setup: Setup) -> dict[str, float]:
    """Microseconds a tensor for calls that list no blocks: they make every check, and move nothing."""
    calls = 200
    tensors = [
        torch.zeros(2, HEADS, BLOCK_SIZE, 2 * HEAD_DIM, dtype=torch.float16) for _ in range(setup.layers)
    ]
    arrays = [tensor.numpy() for tensor in tensors]
    no_blocks = torch.zeros(0, dtype=torch.int64)
    cases = {
        "one torch tensor, ids in a list": (partial(kvpack.pack, tensors[0], []), 1),
        "one torch tensor, ids in a tensor": (partial(kvpack.pack, tensors[0], no_blocks), 1),
        "a list of torch tensors": (partial(kvpack.pack, tensors, []), setup.layers),
        "one NumPy array": (partial(kvpack.pack, arrays[0], []), 1),
        "a list of NumPy arrays": (partial(kvpack.pack, arrays, []), setup.layers),
        "for scale: torch's __dlpack__ alone": (tensors[0].__dlpack__, 1),
    }

    def trial(call: Callable[[], object], count: int) -> float:
        return seconds(lambda: [call() for _ in range(calls)]) / calls / count * 1e6

    return medians({name: partial(trial, *case) for name, case in cases.items()}, setup.rounds * 3)


def print_row(row: Row) -> None:
    times = [f"{row[key]:.1f}" if key in row else "" for key in ("vllm_us_a_layer", "kvpack_us_a_layer")]
    result = (
        f"skipped: {row['skipped']}"
        if "skipped" in row
        else f"{times[0]:>12}{times[1]:>12}{row['speedup']:>9.2f}x"
    )
    print(f"{row['case']:<40}{row['layout']:<8}{result}", file=sys.stderr)


def print_peer(row: Row) -> None:
    result = "skipped: {skipped}" if "skipped" in row else "{gb_per_s:>12.2f}{speedup:>21.2f}x  {way}"
    print(("{case:<24}{entrant:<10}{layout:<8}" + result).format(**row), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--blocks", type=int, default=160, help="in each layer")
    parser.add_argument("--rounds", type=int, default=9, help="of the longest case; shorter ones get more")
    parser.add_argument("--threads", type=int, default=1, help="the OpenMP team that both sides use")
    parser.add_argument("--without-tcmalloc", action="store_true", help="run although it slows vLLM down")
    parser.add_argument("--libxsmm", type=Path, default="libxsmm.so.2", help="libxsmm 2's shared library")
    parser.add_argument(
        "--loops", type=Path, default=peers.LOOPS, help="the library that benches/peers builds"
    )
    parser.add_argument("--json", action="store_true", help="write the record to standard output")
    args = parser.parse_args()

    tcmalloc = "libtcmalloc" in Path("/proc/self/maps").read_text()
    if not tcmalloc and not args.without_tcmalloc:
        parser.error("vLLM is at its best only with tcmalloc: set LD_PRELOAD=libtcmalloc_minimal.so.4")
    if (
        CpuPlatform.pack_kv_cache.__func__.__code__.co_filename
        != sys.modules[CpuPlatform.__module__].__file__
    ):
        parser.error("a plugin has replaced vLLM's pack_kv_cache")
    setup = Setup(args.layers, args.blocks, args.rounds, args.threads)
    torch.set_num_threads(setup.threads)
    # A vLLM worker holds this permission too.
    kvpack.enable_backend("amx")

    record: Row = {
        "cpu": cpu_name(),
        "cores": cores(),
        "backend": kvpack.selected_backend().name,
        "vllm": vllm.__version__,
        "torch": torch.__version__,
        "tcmalloc": tcmalloc,
        **vars(setup),
    }
    print(", ".join(f"{key}: {value}" for key, value in record.items()), file=sys.stderr)
    print(
        f"\n{'median microseconds a layer':<40}{'layout':<8}{'vLLM':>12}{'kvpack':>12}{'ratio':>10}",
        file=sys.stderr,
    )
    record["rows"] = []
    for benchmark in (packing, token_writes):
        for layout in LAYOUTS:
            for row in benchmark(setup, layout):
                record["rows"].append(row)
                print_row(row)
    record["overhead_us_a_tensor"] = call_overhead(setup)
    print("\nmicroseconds that a call adds for each tensor", file=sys.stderr)
    for case, microseconds in record["overhead_us_a_tensor"].items():
        print(f"{case:<42}{microseconds:>12.2f}", file=sys.stderr)
    torch.set_num_threads(1)
    print(
        f"\n{'in place, on one thread':<34}{'layout':<8}{'GB/s':>12}{'kvpack over it':>22}",
        file=sys.stderr,
    )
    for layout in LAYOUTS:
        for row in against_peers(setup, layout, args.loops, args.libxsmm):
            record["rows"].append(row)
            print_peer(row)
    if args.json:
        print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
