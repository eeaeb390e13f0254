"""What the check of a ticket adds to a hand-off, in live servers: stock vLLM on both sides against kvpack."""

import collections
import statistics
import sys
from dataclasses import replace

from client import answer_of, decode, prefill
from models import random_prompt
from oracle import cpu_prefill, decoder
from timing import cpu_name, milliseconds, run

TOKENS, ROUNDS = 9000, 15
STRETCHES = ("issue", "before", "after")


def hand_off(source, server, tokens):
    """The answer, and the seconds of each stretch."""
    with source.witnessed("checked") as issued, server.witnessed("checked") as checked:
        answer = answer_of(decode(server, tokens, prefill(source, tokens), max_tokens=2))
    return answer, dict(collections.ChainMap(*checked)) | {"issue": issued[-1]["issue"]}


def main(fleet):
    # The check never touches the cache, so a tiny model does.
    specs = [replace(spec, model="dense", max_tokens=9216) for spec in (cpu_prefill("fp16"), decoder("fp16"))]
    servers = fleet(*(replace(spec, kvpack=mode) for mode in ("off", "strict") for spec in specs))
    pairs, records = {"stock vLLM": servers[:2], "kvpack": servers[2:]}, collections.defaultdict(list)
    for seed in range(1 + ROUNDS):  # the first has the handshake, and is not counted
        tokens, answers = random_prompt(TOKENS, seed), []
        for name, pair in pairs.items():
            answer, seconds = hand_off(*pair, tokens)
            answers.append(answer)
            records[name].append(seconds)
        if answers[0] != answers[1]:
            sys.exit(f"the decoders disagree: {answers}")
    servers[3].wait_until(lambda: servers[3].metric("kvpack_converted_requests_total") == 1 + ROUNDS)

    print(f"{cpu_name()}, {TOKENS} tokens. Milliseconds: median (least) of {ROUNDS}.")
    print("| servers | issuing the ticket | from arrival to the read | from the read to its use | all |")
    totals = {}
    for name, (_, *own) in records.items():
        totals[name] = [sum(each[stretch] for stretch in STRETCHES) for each in own]
        columns = [[each[stretch] for each in own] for stretch in STRETCHES] + [totals[name]]
        print("|", " | ".join([name, *map(milliseconds, columns)]), "|")
    added = statistics.median(totals["kvpack"]) - statistics.median(totals["stock vLLM"])
    print(f"The check adds {added * 1e3:.2f} ms.")


if __name__ == "__main__":
    run(main)
