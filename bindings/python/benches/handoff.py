"""Times the ways from a GPU's plain KV cache to host memory and back, as times one dense copy.

The cache is Qwen3-0.6B's after 9,216 tokens, with its blocks scattered on both sides. Each way's bytes are
checked against torch's before it is timed. It needs a CUDA GPU, torch and Triton. Rows go to standard error.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from measure import MismatchError, cores, cpu_name, medians, seconds

import kvpack
from kvpack import Cache, _device
from kvpack._device.registration import register

Row = dict[str, Any]

LAYERS, BLOCKS, USED = 28, 160, 144
BLOCK = (8, 64, 256)
FP8, SCALE = torch.float8_e4m3fn, 0.5
# An idle OpenMP team spins for a while, which would slow the next run down.
OPENMP_SPIN_SECONDS = 0.05


def by_torch(blocks: torch.Tensor, layout: str) -> torch.Tensor:
    def panels(matrix: torch.Tensor) -> torch.Tensor:
        return matrix.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 16)).transpose(-3, -2).flatten(-4)

    if layout == "plain":
        return blocks
    keys, values = blocks.chunk(2, dim=-1)
    halves = (
        [keys.mT.flatten(-2), values.flatten(-2)] if layout == "vec" else [panels(keys), panels(values.mT)]
    )
    return torch.cat(halves, dim=-1).view(blocks.shape)


@dataclass
class Entrant:
    row: Row
    run: Callable[[], object]
    cpu_seconds: list[float] = field(default_factory=list)

    def time(self) -> float:
        torch.cuda.synchronize()
        before = time.process_time()
        elapsed = seconds(self.run)
        self.cpu_seconds.append(time.process_time() - before)
        return elapsed


class Handoff:
    """One request's blocks on the GPU, and the kinds of host memory that they may go to."""

    def __init__(self) -> None:
        def layers(dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
            return [torch.ones(BLOCKS, *BLOCK, device=device).to(dtype) for _ in range(LAYERS)]

        torch.manual_seed(0)
        self.gpu = [layer.normal_() for layer in layers(torch.bfloat16, "cuda")]
        self.pageable, self.registered, self.fp8 = layers(torch.bfloat16), layers(torch.bfloat16), layers(FP8)
        if failure := register(self, self.registered + self.fp8, self.gpu[0].device):
            sys.exit(failure)
        self.sources, self.places = (torch.randperm(BLOCKS)[:USED].tolist() for _ in range(2))
        self.dense = torch.randn(LAYERS * USED, *BLOCK, dtype=torch.bfloat16, device="cuda")
        self.pinned = torch.empty_like(self.dense, device="cpu", pin_memory=True)

    def copy(self, blocks: int, back: bool) -> Entrant:
        source, destination = self.dense[: LAYERS * blocks], self.pinned[: LAYERS * blocks]
        source, destination = (destination, source) if back else (source, destination)
        return Entrant({"way": "copy"}, lambda: destination.copy_(source))

    def checked(self, row: Row, run: Callable[[], object], host: list[torch.Tensor], blocks: int) -> Entrant:
        for layer in host:
            layer.view(torch.uint8).zero_()
        _device.taken.clear()
        run()
        if not all(map(row["way"].startswith, _device.taken)):
            raise MismatchError(f"{row} went another way")
        for source, layer in zip(self.gpu, host, strict=True):
            plain = source[self.sources[:blocks]]
            plain = (plain.float() / SCALE).to(FP8).view(torch.uint8) if layer.dtype == FP8 else plain
            expected = plain.new_zeros(source.shape)
            expected[self.places[:blocks]] = by_torch(plain, row["layout"])
            if not torch.equal(layer.cuda().view(torch.uint8), expected.view(torch.uint8)):
                raise MismatchError(row)
        return Entrant(row, run)

    def kvpack(
        self, way: str, host: list[torch.Tensor], layout: str, blocks: int = USED, **options: Any
    ) -> Entrant:
        caches = (
            Cache.fused(self.gpu, order="head-major"),
            Cache.fused(host, order="head-major", layout=layout),
        )
        lists = self.sources[:blocks], self.places[:blocks]
        cast = kvpack.Quantize(SCALE, SCALE) if host is self.fp8 else None
        row = {"way": way, "layout": layout, **options}
        return self.checked(row, lambda: kvpack.convert(*caches, *lists, cast=cast, **options), host, blocks)

    def vllm(self, threads: int) -> Entrant:
        """The torch calls of vLLM's copy: for each layer, a gather, a transfer and a scatter."""

        def run() -> None:
            torch.set_num_threads(threads)
            sources, places = torch.tensor(self.sources, device="cuda"), torch.tensor(self.places)
            for layer, host in zip(self.gpu, self.pageable, strict=True):
                host[places] = layer[sources].cpu()

        row = {"way": "vllm", "layout": "plain", "threads": threads}
        return self.checked(
            row | {"tcmalloc": "tcmalloc" in os.environ.get("LD_PRELOAD", "")}, run, self.pageable, USED
        )

    def back(self, layout: str) -> Entrant:
        """From packed blocks in registered memory to plain ones on the GPU."""
        host = [torch.zeros_like(layer) for layer in self.registered]
        if failure := register(self, host, self.gpu[0].device):
            sys.exit(failure)
        for source, layer in zip(self.gpu, host, strict=True):
            layer[self.places] = by_torch(source[self.sources], layout).cpu()
        gpu = [torch.zeros_like(layer) for layer in self.gpu]
        caches = Cache.fused(host, order="head-major", layout=layout), Cache.fused(gpu, order="head-major")
        entrant = Entrant(
            {"way": "direct", "layout": layout}, partial(kvpack.convert, *caches, self.places, self.sources)
        )
        _device.taken.clear()
        entrant.run()
        is_right = all(a[self.sources].equal(b[self.sources]) for a, b in zip(gpu, self.gpu, strict=True))
        if not is_right or list(_device.taken) != ["direct"]:
            raise MismatchError(entrant.row)
        return entrant

    def race(
        self, entrants: list[Entrant], rounds: int, blocks: int = USED, back: bool = False
    ) -> Iterator[Row]:
        entrants = [self.copy(blocks, back), *entrants]
        time.sleep(OPENMP_SPIN_SECONDS)
        times = medians({index: entrant.time for index, entrant in enumerate(entrants)}, rounds)
        for index, entrant in enumerate(entrants):
            figures = {"ms": times[index] * 1e3, "cpu_ms": statistics.median(entrant.cpu_seconds[1:]) * 1e3}
            figures["times_the_copy"] = times[index] / times[0]
            yield {
                "step": "back to the GPU" if back else "hand-off",
                "tokens": blocks * BLOCK[1],
                **entrant.row,
                **{k: round(v, 3) for k, v in figures.items()},
            }


def vllm_rows(handoff: Handoff, rounds: int) -> Iterator[Row]:
    return handoff.race([handoff.vllm(threads) for threads in (1, cores())], min(rounds, 5))


def kvpack_rows(handoff: Handoff, args: argparse.Namespace) -> Iterator[Row]:
    direct = [handoff.kvpack("direct", handoff.registered, layout) for layout in ("plain", "vec", "amx")]
    direct += [handoff.kvpack("direct, to fp8", handoff.fp8, layout) for layout in ("vec", "amx")]
    yield from handoff.race(direct, args.rounds)
    one_block = [handoff.kvpack("direct", handoff.registered, layout, blocks=1) for layout in ("vec", "amx")]
    yield from handoff.race(one_block, 30 * args.rounds, blocks=1)
    for backend in (each.name for each in kvpack.backends() if each.name != "scalar"):
        if not (state := kvpack.enable_backend(backend)).available:
            yield {"step": "hand-off", "way": "staged", "backend": backend, "skipped": state.reason}
            continue
        staged = [
            handoff.kvpack("staged", handoff.pageable, layout, backend=backend, threads=threads)
            for threads in args.threads
            for layout in ("vec", "amx")
        ]
        yield from handoff.race(staged, args.rounds)


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    handoff = Handoff()
    if not args.only_vllm:
        yield from handoff.race([handoff.back(layout) for layout in ("vec", "amx")], args.rounds, back=True)
        if args.only_back:
            return
        yield from kvpack_rows(handoff, args)
    yield from vllm_rows(handoff, args.rounds)
    if args.tcmalloc:
        command = [sys.executable, __file__, "--only-vllm", "--json", f"--rounds={args.rounds}"]
        environment = os.environ | {"LD_PRELOAD": args.tcmalloc}
        yield from json.loads(subprocess.check_output(command, env=environment))["rows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--tcmalloc", help="the path of libtcmalloc_minimal.so, to run vLLM's copy with it too"
    )
    parser.add_argument("--only-vllm", action="store_true", help="leave kvpack out")
    parser.add_argument("--only-back", action="store_true", help="time only the way back to the GPU")
    parser.add_argument("--json", action="store_true", help="write the record to standard output")
    args = parser.parse_args()

    record: Row = {"cpu": cpu_name(), "cores": cores(), "gpu": torch.cuda.get_device_name()}
    record |= {"torch": str(torch.__version__), "kvpack": kvpack.__version__, "rows": []}
    for row in all_rows(args):
        record["rows"].append(row)
        print(", ".join(f"{key}: {value}" for key, value in row.items()), file=sys.stderr)
    if args.json:
        print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
