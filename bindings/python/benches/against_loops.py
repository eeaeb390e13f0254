"""Times kvpack against native loops, on jobs too short to call from Python one at a time.

Data in cache is packed beside libxsmm, and a decode step is written beside a plain loop. Both sides of
each race run in the library that `benches/peers` builds. docs/cli.md has the set-up.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from measure import MismatchError, cpu_name, medians, seconds
from peers import BLOCK_SIZE, HEAD_DIM, HEADS, Run, UnavailableError, Ways, Work

import kvpack

# The blocks of a job, and how often it is repeated in one timed run.
CACHED = {"hot": (1, 96), "warm": (12, 16)}
REQUESTS, LAYERS, BLOCKS = 32, 28, 160

Row = dict[str, Any]


def plan(loops: Path, layout: str, blocks: int, rows: int = 0) -> c_void_p:
    make = peers.load(loops).plan
    make.restype = c_void_p
    return c_void_p(make(layout == "amx", c_size_t(blocks), c_size_t(rows)))


def random_bits(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def check(ways: Ways, layer: torch.Tensor, ids: torch.Tensor) -> None:
    results = {way: layer.clone() for way in ways}
    for way, run in ways.items():
        run(results[way], ids)
    for way, result in results.items():
        if not torch.equal(result, results["kvpack"]) or torch.equal(result, layer):
            raise MismatchError(f"{way} and kvpack did not make the same change")


def in_cache(args: argparse.Namespace, layout: str, workload: str, is_in_place: bool) -> Row:
    blocks, repeats = CACHED[workload]
    layer = random_bits(blocks * (1 if is_in_place else 2), HEADS, BLOCK_SIZE, 2 * HEAD_DIM)
    ids, pack = torch.randperm(blocks), partial(peers.load(args.loops).pack, plan(args.loops, layout, blocks))

    def entrants(work: Work) -> tuple[Ways, Run]:
        return peers.libxsmm_ways(args.loops, args.libxsmm, layout, work), partial(work.run, pack)

    def race(ways: Ways, rounds: int) -> dict[str, float]:
        return medians({way: partial(seconds, partial(run, layer, ids)) for way, run in ways.items()}, rounds)

    theirs, ours = entrants(Work(1, is_in_place))
    check({**theirs, "kvpack": ours}, layer, ids)
    theirs, ours = entrants(Work(repeats, is_in_place))
    way, best = peers.fastest(theirs, partial(race, rounds=9))
    times = race({"peer": best, "kvpack": ours}, args.rounds)
    return {"peer": f"libxsmm: {way}", **{f"{name}_us": time / repeats * 1e6 for name, time in times.items()}}


def decode_step(args: argparse.Namespace, layout: str) -> Row:
    layers = list(random_bits(BLOCKS, HEADS, BLOCK_SIZE, 2 * HEAD_DIM).repeat(LAYERS, 1, 1, 1, 1))
    keys, values = random_bits(2, REQUESTS, HEADS, HEAD_DIM)
    library = peers.load(args.loops)

    def write(function: Callable[[object], object], layer: torch.Tensor, slots: torch.Tensor) -> None:
        function(peers.words(keys, values, slots, REQUESTS, layer, BLOCKS))

    def draw() -> torch.Tensor:
        return torch.randperm(BLOCKS)[:REQUESTS] * BLOCK_SIZE + torch.randint(BLOCK_SIZE, (REQUESTS,))

    def trial(run: Run) -> float:
        slots = draw()
        return seconds(lambda: [run(layer, slots) for layer in layers])

    ways: Ways = {
        "peer": partial(write, partial(library.write_plainly, layout == "amx")),
        "kvpack": partial(
            write, partial(library.write_with_kvpack, plan(args.loops, layout, BLOCKS, REQUESTS))
        ),
    }
    check(ways, layers[0], draw())
    times = medians({name: partial(trial, run) for name, run in ways.items()}, args.rounds)
    return {"peer": "a plain loop", **{f"{name}_us": time / LAYERS * 1e6 for name, time in times.items()}}


def rows(args: argparse.Namespace) -> Iterator[Row]:
    races: dict[str, Callable[..., Row]] = {
        f"{workload}, {place}": partial(in_cache, workload=workload, is_in_place=place == "in place")
        for workload in CACHED
        for place in ("in place", "out of place")
    }
    for case, race in (races | {"decode step": decode_step}).items():
        for layout in ("vec", "amx"):
            try:
                row = race(args, layout)
                row["speedup"] = row["peer_us"] / row["kvpack_us"]
                result = "{peer_us:>10.1f}{kvpack_us:>10.1f}{speedup:>9.2f}x  {peer}"
            except UnavailableError as error:
                row, result = {"skipped": str(error)}, "skipped: {skipped}"
            print(f"{case:<24}{layout:<8}{result.format(**row)}", file=sys.stderr)
            yield {"case": case, "layout": layout, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=51)
    parser.add_argument("--libxsmm", type=Path, default="libxsmm.so.2", help="libxsmm 2's shared library")
    parser.add_argument(
        "--loops", type=Path, default=peers.LOOPS, help="the library that benches/peers builds"
    )
    parser.add_argument("--json", action="store_true", help="write the record to standard output")
    args = parser.parse_args()
    torch.set_num_threads(1)
    kvpack.enable_backend("amx")
    record: Row = {"cpu": cpu_name(), "backend": kvpack.selected_backend().name, "rounds": args.rounds}
    print(", ".join(f"{key}: {value}" for key, value in record.items()), file=sys.stderr)
    print(
        f"\n{'median microseconds':<24}{'layout':<8}{'the peer':>10}{'kvpack':>10}{'ratio':>10}",
        file=sys.stderr,
    )
    record["rows"] = list(rows(args))
    if args.json:
        print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
