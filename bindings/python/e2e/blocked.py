"""How long a received request blocks the decode worker, in live servers, with stock vLLM and with kvpack."""

import os
import sys
import time
from dataclasses import replace

from client import answer_of, decode, prefill, prompt
from fleet import through_nixl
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
                start = time.perf_counter()
                answers.append(answer_of(decode(server, tokens, ticket, max_tokens=2)))
                seconds = time.perf_counter() - start
            (record,) = witnessed
            own.append([record["connector"] - record["nixl"], record["nixl"], record["connector"], seconds])
        if any(each != answers[0] for each in answers):
            sys.exit(f"the decoders disagree: {answers}")
    return [own[1:] for own in records]


def main(fleet):
    preload_tcmalloc()
    cores = tuple(sorted(os.sched_getaffinity(0))[:16])
    specs = {
        "prefill": replace(gpu_prefill("fp16"), sends="plain"),
        "stock vLLM": decoder("fp16", "off", cores=cores),
        "kvpack through NIXL": through_nixl(decoder("fp16", cores=cores)),
        "kvpack on one host": decoder("fp16", cores=cores),
    }
    source, *decoders = fleet(*(replace(spec, max_tokens=4096) for spec in specs.values()))
    print(f"{cpu_name()}, {len(cores)} threads. Milliseconds: median (least) of {ROUNDS}.")
    print("| tokens | decoder | converting | NIXL's own calls | blocked in all | the decode request |")
    for length in LENGTHS:
        for name, records in zip(list(specs)[1:], measure(source, decoders, prompt(length)), strict=True):
            print("|", " | ".join([str(length), name, *map(milliseconds, zip(*records, strict=True))]), "|")
    decoders[-1].wait_for_metric(
        len(LENGTHS) * (1 + ROUNDS), "kvpack_peer_requests_total", way="shared_memory"
    )


if __name__ == "__main__":
    run(main)
