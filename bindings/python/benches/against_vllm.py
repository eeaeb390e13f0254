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
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn

import kvpack
from kvpack.vllm import reshape_and_cache

LAYOUTS = ("vec", "amx")
# Blocks in a request, and how many times the rounds that a long run gets.
WORKLOADS = {"long": (144, 1), "medium": (16, 3), "short": (1, 10)}
WRITTEN_TOKENS = {1024: 3, 1: 20}
# Powers of two keep values that fp8 holds exact, where vLLM 0.32's truncation agrees with rounding.
SCALES = {"auto": (1.0, 1.0), "fp8_e4m3": (0.5, 2.0)}
# The layers that an entrant's ways are tried on, to find its fastest. They outgrow most CPUs' caches.
HEAT_LAYERS = 4
LOOPS = Path(__file__).resolve().parents[3] / "target/release/libkvpack_peers.so"
UNSUPPORTED = "vLLM's op does not run this on this CPU"

Row = dict[str, Any]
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

    def draw_slots(self, tokens: int) -> torch.Tensor:
        """The slots of a request's next tokens, which start anywhere if they do not fill blocks."""
        blocks = self.draw_blocks(-(-tokens // BLOCK_SIZE))
        slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
        first = int(torch.randint(len(slots) - tokens + 1, ()))
        return slots[first : first + tokens]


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


def checked(name: str, ways: Ways, layer: torch.Tensor, ids: torch.Tensor, layout: str) -> Ways:
    """The floor must invert the listed blocks, and the others must pack them to the same bytes as kvpack."""
    expected = layer.clone()
    if name == "floor":
        expected.view(torch.int16)[ids] ^= -1
    else:
        kvpack.pack(expected, ids, layout=layout)
    for way, run in ways.items():
        found = layer.clone()
        if not supported(run, found, ids):
            raise UnavailableError(UNSUPPORTED)
        if not torch.equal(found.view(torch.int64), expected.view(torch.int64)):
            raise MismatchError(f"{name} ({way}) wrote the wrong bytes for {layout}")
    return ways


def against_peers(setup: Setup, layout: str, loops: Path, libxsmm: Path) -> Iterator[Row]:
    """The long workload on one thread, with every entrant's fastest way in one race."""
    layers = setup.cache(torch.bfloat16)
    blocks = min(WORKLOADS["long"][0], setup.blocks)
    draw = partial(setup.draw_blocks, blocks)
    with packers(layout, 1) as packer:
        entrants: dict[str, Callable[[], Ways]] = {
            "vllm": lambda: {"pack_kv_cache": packer["vllm"]},
            "torch": partial(peers.torch_ways, layout),
            "libxsmm": partial(peers.libxsmm_ways, loops, libxsmm, layout),
            "kvpack": lambda: {"pack": packer["kvpack"]},
            "floor": partial(peers.floor_ways, loops, setup.layers),
        }
        rows = {name: {"case": "peers", "layout": layout, "entrant": name} for name in entrants}
        runs: Ways = {}
        for name, offer in entrants.items():
            try:
                ways = checked(name, offer(), layers[0], draw(), layout)
            except UnavailableError as error:
                rows[name]["skipped"] = str(error)
                if error.__cause__:
                    print(error.__cause__, file=sys.stderr)
                continue
            # Each heat drops the slower half.
            while len(ways) > 1:
                heat = race(ways, layers[:HEAT_LAYERS], draw, min(setup.rounds, 5))
                ways = {way: ways[way] for way in sorted(heat, key=heat.__getitem__)[: -(-len(ways) // 2)]}
            rows[name]["way"], runs[name] = ways.popitem()
        times = race(runs, layers, draw, setup.rounds)
    moved = setup.layers * blocks * layers[0][0].nbytes
    for name, row in rows.items():
        if name in times:
            speed = {"gb_per_s": moved / times[name] / 1e9, "speedup": times[name] / times["kvpack"]}
            yield {**row, "tokens": blocks * BLOCK_SIZE, "bytes": moved, **speed}
        else:
            yield row


def write(op: Callable[..., None], rows: Any, options: Any, caches: Any, slots: torch.Tensor) -> None:
    op(*rows, *caches, slots, *options)


def token_writes(setup: Setup, layout: str) -> Iterator[Row]:
    for cache_dtype, scales in SCALES.items():
        quantizing = cache_dtype != "auto"
        layers = setup.cache(torch.uint8 if quantizing else torch.bfloat16)
        for tokens, more in WRITTEN_TOKENS.items():
            tokens = min(tokens, setup.blocks * BLOCK_SIZE)
            exact = torch.randint(-40, 40, (2, tokens, HEADS, HEAD_DIM)).float().to(torch.float8_e4m3fn)
            rows = [half.bfloat16() * scale for half, scale in zip(exact, scales, strict=True)]
            runs = {
                name: partial(write, op, rows, (layout, *scales, cache_dtype))
                for name, op in [("vllm", raw_op), ("kvpack", reshape_and_cache)]
            }
            row = compare(runs, layers, partial(setup.draw_slots, tokens), setup.rounds * more, halves)
            case = f"write {tokens} token{'s' * (tokens > 1)}{', bf16 to fp8' * quantizing}"
            yield {"case": case, "layout": layout, **row}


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
    print(f"{row['case']:<34}{row['layout']:<8}{result}", file=sys.stderr)


def print_peer(row: Row) -> None:
    result = "skipped: {skipped}" if "skipped" in row else "{gb_per_s:>12.2f}{speedup:>21.2f}x  {way}"
    print(("{entrant:<34}{layout:<8}" + result).format(**row), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--blocks", type=int, default=160, help="in each layer")
    parser.add_argument("--rounds", type=int, default=9, help="of the longest case; shorter ones get more")
    parser.add_argument("--threads", type=int, default=1, help="the OpenMP team that both sides use")
    parser.add_argument("--without-tcmalloc", action="store_true", help="run although it slows vLLM down")
    parser.add_argument("--libxsmm", type=Path, default="libxsmm.so.2", help="libxsmm 2's shared library")
    parser.add_argument("--loops", type=Path, default=LOOPS, help="the library that benches/peers builds")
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
        f"\n{'median microseconds a layer':<34}{'layout':<8}{'vLLM':>12}{'kvpack':>12}{'ratio':>10}",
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
        f"\n{'peers: pack, long, one thread':<34}{'layout':<8}{'GB/s':>12}{'kvpack over it':>22}",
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
