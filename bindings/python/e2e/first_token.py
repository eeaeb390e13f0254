"""The time to the first token after a hand-off from a real GPU, and the stall in another request's stream."""

import contextlib
import ctypes.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import requests
from client import answer_of, decode, prefill
from fleet import GPU_PYTHON, Fleet, Spec, on_a_gpu
from models import random_prompt

MODEL, LENGTHS, ROUNDS = "qwen3-0.6b", (130, 2000, 9000), 5
OPTIONS = {"model": MODEL, "max_tokens": 9216, "chunk": 2048, "cache_mib": 3072, "is_timed": True}
CORES = tuple(sorted(os.sched_getaffinity(0))[:8])
# All decode with vLLM's attention, so that only the hand-off differs, and the answers are equal.
DECODER = {"cores": CORES, "attention": "off"}
QUIET_TOKENS = 8
MODES = {
    "stock vLLM": {"kvpack": "off"},
    "kvpack through NIXL": {"settings": (("kvpack_same_host", False),)},
    "kvpack on one host": {},
}


def preload_tcmalloc():
    """vLLM's CPU builds bundle it, and vLLM's own copies and packer are much slower without."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    os.environ["LD_PRELOAD"] = tcmalloc or sys.exit("vLLM at its best needs tcmalloc: libtcmalloc-minimal4")


def milliseconds(seconds):
    return f"{statistics.median(seconds) * 1e3:.0f} ({min(seconds) * 1e3:.0f})"


def cpu_name():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = dict(reversed([map(str.strip, line.split(":", 1)) for line in lines if ":" in line]))
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def first_token(source, decoder, tokens):
    """The answer, and the seconds that the prefill server and the decoder took."""
    start = time.perf_counter()
    ticket = prefill(source, tokens) if decoder else None
    middle = time.perf_counter()
    answer = answer_of(decode(decoder or source, tokens, ticket, max_tokens=1))
    return answer, middle - start, time.perf_counter() - middle


def gaps(source, decoder, tokens):
    """Between another request's tokens on the decoder: the usual one, and the longest during a hand-off."""
    arrivals, is_over = [], threading.Event()
    body = {"prompt": random_prompt(16), "max_tokens": 4096, "ignore_eos": True, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True}

    def listen():
        with requests.post(f"{decoder.url}/v1/completions", json=body, stream=True, timeout=600) as reply:
            lines = filter(None, reply.iter_lines(chunk_size=None))
            arrivals.extend(
                time.perf_counter() for _ in itertools.takewhile(lambda _: not is_over.is_set(), lines)
            )

    def wait_for(count):
        while len(arrivals) < count:
            assert listener.is_alive(), "the other request ended early"
            time.sleep(0.005)

    (listener := threading.Thread(target=listen, daemon=True)).start()
    wait_for(QUIET_TOKENS + 1)
    first_token(source, decoder, tokens)
    wait_for(len(arrivals) + 2)
    is_over.set()
    listener.join()
    between = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    usual = statistics.median(between[:QUIET_TOKENS])
    time.sleep(4 * usual)  # the decoder takes a step or two to drop the request
    return usual, max(between[QUIET_TOKENS:])


def measure(source, decoder, seed):
    """The answers, and each figure in seconds, by the prompt's length."""
    answers, figures = [], {}
    for length in LENGTHS:
        tokens = random_prompt(length, seed)
        before = decoder.metric("kvpack_conversion_seconds_sum")
        answer, *halves = first_token(source, decoder, tokens)
        converting = decoder.metric("kvpack_conversion_seconds_sum") - before
        *_, gpu_alone = first_token(source, None, tokens)
        answers.append(answer)
        figures[length] = [gpu_alone, *halves, sum(halves), *gaps(source, decoder, tokens)]
        row = " ".join(f"{each * 1e3:.1f}" for each in figures[length])
        print(f"  {length} tokens: {row}; kvpack converted for {converting * 1e3:.1f}", file=sys.stderr)
    return answers, figures


def the_very_first(source, decoder):
    """The seconds of the hand-off that has the handshake, once each server has compiled what it needs."""
    for length in LENGTHS:
        first_token(source, None, random_prompt(length))
    first_token(decoder, None, random_prompt(LENGTHS[0]))
    _, *halves = first_token(source, decoder, random_prompt(LENGTHS[-1]))
    print(f"  the very first: {halves[0] * 1e3:.1f} {halves[1] * 1e3:.1f}", file=sys.stderr)
    return sum(halves)


@contextlib.contextmanager
def alone(pair, pairs):
    """NIXL's threads spin even when idle."""
    with contextlib.ExitStack() as stack:
        for server in set(itertools.chain(*pairs.values())).difference(pair):
            stack.enter_context(server.paused())
        yield


def main(fleet):
    preload_tcmalloc()
    os.environ.setdefault("UCX_TLS", "all")  # NIXL at its best on one host
    specs = {
        name: (on_a_gpu("bf16", **mode, **OPTIONS), Spec("decode", "bf16", **DECODER, **mode, **OPTIONS))
        for name, mode in MODES.items()
    }
    servers = iter(fleet(*itertools.chain(*specs.values())))
    pairs, records, firsts = {name: (next(servers), next(servers)) for name in MODES}, defaultdict(list), []
    disagreements = []
    for seed in range(1 + ROUNDS):  # the first is not counted
        answers = []
        for name, pair in pairs.items():
            print(f"round {seed} of {ROUNDS}, {name}", file=sys.stderr)
            with alone(pair, pairs):
                firsts += [] if seed else [f"{name} {the_very_first(*pair) * 1e3:.0f}"]
                own, figures = measure(*pair, seed)
            answers.append(own)
            for length in LENGTHS if seed else ():
                records[length, name].append(figures[length])
        if any(each != answers[0] for each in answers):
            disagreements.append(answers)

    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    gpu = subprocess.check_output(query, text=True).splitlines()[0] if GPU_PYTHON else "A stand-in for a GPU"
    print(f"{gpu}; {len(CORES)} cores of {cpu_name()}; UCX_TLS={os.environ['UCX_TLS']}.")
    print(f"Milliseconds: median (least) of {ROUNDS}.")
    print("| tokens | servers | the GPU alone | prefill | decode | first token | usual gap | longest gap |")
    for length, name in itertools.product(LENGTHS, pairs):
        columns = (milliseconds(each) for each in zip(*records[length, name], strict=True))
        print("|", " | ".join([str(length), name, *columns]), "|")
    print(f"The very first hand-off, of {LENGTHS[-1]} tokens and with the handshake: {'; '.join(firsts)}.")

    if disagreements:
        sys.exit(f"the decoders disagree: {disagreements}")
    handed_off = 1 + 2 * len(LENGTHS) * (1 + ROUNDS)
    for (_, decoder), way in zip(list(pairs.values())[1:], ("nixl", "shared_memory"), strict=True):
        decoder.wait_for_metric(handed_off, "kvpack_peer_requests_total", way=way)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as logs,
        Fleet(lambda name: Path(tempfile.mkdtemp(name, dir=logs))) as fleet,
    ):
        main(fleet)
