"""What conversion adds to a request that LMCache saves, and to one that it loads."""

import os
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path
from statistics import median

from client import answer_of, decode, prompt
from fleet import Spec
from lmcache_server import lmcache_server
from timing import cpu_name, milliseconds, preload_tcmalloc, run

TOKENS, ROUNDS, LOADS = 4000, 7, 5
OPTIONS = {"store": "lmcache", "connector": "", "max_tokens": 4096, "chunk": 4096, "caches_prefixes": False}
OPTIONS |= {"cores": tuple(sorted(os.sched_getaffinity(0))[:8])}


def ask(server, salt):
    """The answer, the request's seconds, and those of them in the connector."""
    with server.witnessed("stored") as calls:
        start = time.perf_counter()
        answer = answer_of(decode(server, prompt(TOKENS), None, salt, max_tokens=1))
        seconds = time.perf_counter() - start
        time.sleep(0.5)  # for the steps that end the save and release its memory
    return answer, seconds, sum(calls)


def main(fleet):
    with tempfile.TemporaryDirectory() as directory, lmcache_server(Path(directory), gibibytes=2):
        preload_tcmalloc()
        servers = fleet(
            *(Spec("decode", "bf16", "strict", store_layout=each, **OPTIONS) for each in ("native", "plain"))
        )
        records = defaultdict(list)
        for round_ in range(1 + ROUNDS):  # the first is not counted
            salts = [uuid.uuid4().hex for _ in servers]
            for kind in ["save"] + ["load"] * LOADS:
                answers = []
                for server, salt in zip(servers, salts, strict=True):
                    answer, *seconds = ask(server, salt)
                    answers.append(answer)
                    records[kind, server.spec.store_layout] += [seconds] * bool(round_)
                if answers[0] != answers[1]:
                    sys.exit(f"the servers disagree: {answers}")
        for server in servers:
            server.wait_for_metric(
                (1 + ROUNDS) * LOADS * (TOKENS // 64 * 64), "external_prefix_cache_hits_total"
            )
        fleet.close()

    print(f"{cpu_name()}; {TOKENS} tokens. Milliseconds: median (least).")
    print("| | native | plain | ratio |")
    for kind in ("save", "load"):
        for at, part in enumerate(("the request", "in the connector")):
            native, plain = ([each[at] for each in records[kind, layout]] for layout in ("native", "plain"))
            columns = milliseconds(native, 0), milliseconds(plain, 0), f"{median(plain) / median(native):.2f}"
            print("|", " | ".join([f"{kind}, {part}", *columns]), "|")


if __name__ == "__main__":
    run(main)
