"""How long a received request blocks the decode worker, in live servers, with stock vLLM and with kvpack."""

import ctypes.util
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from client import answer_of, decode, prefill, prompt
from fleet import Fleet
from oracle import decoder, gpu_prefill

LENGTHS = (128, 4000)
ROUNDS = 15


def measure(source, decoders, tokens):
    """Each decoder's records. They take turns, after a round that is not counted."""
    records = [[] for _ in decoders]
    # From now on the prompt is a prefix-cache hit, whose last block is summed in another order.
    prefill(source, tokens, salt="computed once")
    for _ in range(1 + ROUNDS):
        answers = []
        for server, own in zip(decoders, records, strict=True):
            ticket = prefill(source, tokens, salt="computed once")
            with server.witnessed("blocked") as witnessed:
                answers.append(answer_of(decode(server, tokens, ticket, max_tokens=2)))
            (record,) = witnessed
            own.append(record)
        if answers[0] != answers[1]:
            sys.exit(f"the decoders disagree: {answers}")
    return [own[1:] for own in records]


def milliseconds(seconds):
    return f"{statistics.median(seconds) * 1e3:.2f} ({min(seconds) * 1e3:.2f})"


def cpu_name():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(line for line in lines if "model name" in line).partition(": ")[2]


def main(fleet):
    # vLLM's own builds bundle it, and its packer's temporary tensors are much slower without.
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    os.environ["LD_PRELOAD"] = tcmalloc or sys.exit("vLLM at its best needs tcmalloc: libtcmalloc-minimal4")
    cores = tuple(sorted(os.sched_getaffinity(0))[:16])
    specs = [gpu_prefill("fp16"), decoder("fp16", "off", cores=cores), decoder("fp16", cores=cores)]
    source, *decoders = fleet(*(replace(spec, max_tokens=4096) for spec in specs))
    print(f"{cpu_name()}, {len(cores)} threads. Milliseconds: median (least) of {ROUNDS}.")
    print("| tokens | stock vLLM | kvpack | ratio | NIXL's own calls, stock | with kvpack |")
    for length in LENGTHS:
        records = measure(source, decoders, prompt(length))
        stock, ours = ([each["connector"] - each["nixl"] for each in own] for own in records)
        ratio = f"{statistics.median(stock) / statistics.median(ours):.1f}"
        nixl = (milliseconds([each["nixl"] for each in own]) for own in records)
        print("|", " | ".join([str(length), milliseconds(stock), milliseconds(ours), ratio, *nixl]), "|")


def run(main):
    with (
        tempfile.TemporaryDirectory() as logs,
        Fleet(lambda name: Path(tempfile.mkdtemp(name, dir=logs))) as fleet,
    ):
        main(fleet)


if __name__ == "__main__":
    run(main)
