"""How long a received request blocks the decode worker, in live servers, with stock vLLM and with kvpack."""

import os
import statistics
import sys
from dataclasses import replace

from client import answer_of, decode, prefill, prompt
from oracle import decoder, gpu_prefill
from timing import cpu_name, milliseconds, preload_tcmalloc, run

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


def main(fleet):
    preload_tcmalloc()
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


if __name__ == "__main__":
    run(main)
