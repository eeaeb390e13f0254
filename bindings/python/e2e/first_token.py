"""The time to the first token after a hand-off from a real GPU, and what the hand-off costs either server.

It prints a record for benches/records, whose times are medians in milliseconds.
"""

import contextlib
import ctypes.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from client import answer_of, decode, post, prefill
from fleet import GPU_PYTHON, Fleet, Spec, on_a_gpu
from models import random_prompt
from vllm import __version__ as vllm_version

import kvpack

MODEL, LENGTHS, ROUNDS = "qwen3-0.6b", (130, 2000, 9000), 5
OPTIONS = {"model": MODEL, "max_tokens": 9216, "is_timed": True}
CORES = tuple(sorted(os.sched_getaffinity(0))[:8])
# All decode with vLLM's attention, so that only the hand-off differs, and the answers are equal.
DECODER = {"cores": CORES, "attention": "off", "cache_mib": 3072}
QUIET_TOKENS, LATER_TOKENS = 5, 3
LOAD, LOAD_TOKENS = 32, 2000  # requests at once, which the GPU's cache must hold
ON_ONE_HOST, OVER_TCP = ({"variables": (("UCX_TLS", ways),)} for ways in ("all", "tcp,cuda_copy"))
MODES = {
    "stock vLLM on one host": ON_ONE_HOST | {"kvpack": "off"},
    "kvpack on one host": ON_ONE_HOST,
    "stock vLLM over TCP": OVER_TCP | {"kvpack": "off"},
    "kvpack over TCP": OVER_TCP | {"settings": (("kvpack_same_host", False),)},
}
FIGURES = "gpu_alone_ms", "prefill_ms", "decode_ms", "ms", "later_token_ms", "usual_gap_ms", "longest_gap_ms"


def preload_tcmalloc():
    """vLLM's CPU builds bundle it, and vLLM's own copies and packer are much slower without."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    os.environ["LD_PRELOAD"] = tcmalloc or sys.exit("vLLM at its best needs tcmalloc: libtcmalloc-minimal4")


def milliseconds(seconds):
    return round(statistics.median(seconds) * 1e3, 1)


def record(**fields):
    print(json.dumps(fields, separators=(",", ":")), flush=True)


def record_the_run(model, rounds):
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    gpu = subprocess.check_output(query, text=True).splitlines()[0] if GPU_PYTHON else None
    releases = {"vllm": vllm_version.partition("+")[0], "kvpack": kvpack.__version__}
    record(cpu=cpu_name(), cores=len(CORES), gpu=gpu, **releases, model=model, rounds=rounds)


def cpu_name():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = dict(reversed([map(str.strip, line.split(":", 1)) for line in lines if ":" in line]))
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def stream(server, tokens, count, ticket=None):
    """The moment at which each token arrives, and its logprob."""
    fields = {"max_tokens": count, "logprobs": 0, "kv_transfer_params": ticket}
    with post(server, tokens, stream=True, **fields) as reply:
        assert reply.ok, reply.text
        for line in reply.iter_lines(chunk_size=None):
            assert not line.startswith(b'data: {"error"'), f"{line}\n{server.log[-4000:]}"
            if line.startswith(b"data: {"):
                yield time.perf_counter(), json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]


def first_token(source, decoder, tokens, later=0):
    """The answer, and the seconds of the prefill, of the decoder's first token, and of a later one."""
    start = time.perf_counter()
    ticket = prefill(source, tokens)
    middle = time.perf_counter()
    moments, answer = zip(*stream(decoder, tokens, 1 + later, ticket), strict=True)
    return answer, middle - start, moments[0] - middle, (moments[-1] - moments[0]) / max(1, later)


def by_itself(server, tokens):
    """The seconds of the prefill request, without its hand-off."""
    start = time.perf_counter()
    assert post(server, tokens, max_tokens=1).ok
    return time.perf_counter() - start


def under_load(source, decoder):
    """The seconds for many prompts at once, without hand-offs and with them."""
    prompts = [random_prompt(LOAD_TOKENS, seed) for seed in range(LOAD)]
    with ThreadPoolExecutor(LOAD) as pool:
        start = time.perf_counter()
        list(pool.map(partial(by_itself, source), prompts))
        middle = time.perf_counter()
        tickets = list(pool.map(partial(prefill, source), prompts))
        seconds = middle - start, time.perf_counter() - middle
        list(map(answer_of, pool.map(partial(decode, decoder, max_tokens=1), prompts, tickets)))
    return seconds


def gaps(source, decoder, tokens):
    """Between another request's tokens on the decoder: the usual one, and the longest during a hand-off."""
    arrivals, is_over = [], threading.Event()

    def listen():
        moments = (moment for moment, _ in stream(decoder, random_prompt(16), 4096))
        arrivals.extend(itertools.takewhile(lambda _: not is_over.is_set(), moments))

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
        answer, *halves, later = first_token(source, decoder, tokens, LATER_TOKENS)
        answers.append(answer)
        figures[length] = [
            by_itself(source, tokens),
            *halves,
            sum(halves),
            later,
            *gaps(source, decoder, tokens),
        ]
        print(length, *(f"{each * 1e3:.1f}" for each in figures[length]), file=sys.stderr)
    return answers, figures


def the_very_first(source, decoder):
    """The seconds of the hand-off that has the handshake, once each server has compiled what it needs."""
    for length in LENGTHS:
        by_itself(source, random_prompt(length))
    by_itself(decoder, random_prompt(LENGTHS[0]))
    _, *halves, _ = first_token(source, decoder, random_prompt(LENGTHS[-1]))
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
    specs = (
        (
            on_a_gpu("bf16", cache_mib=8192 if "one host" in name else 3072, **mode, **OPTIONS),
            Spec("decode", "bf16", **DECODER, **mode, **OPTIONS),
        )
        for name, mode in MODES.items()
    )
    servers = iter(fleet(*itertools.chain(*specs)))
    pairs, firsts = {name: (next(servers), next(servers)) for name in MODES}, {}
    records, loads, disagreements = defaultdict(list), defaultdict(list), []
    for seed in range(1 + ROUNDS):  # the first is not counted
        answers = []
        for name, pair in pairs.items():
            print(f"round {seed} of {ROUNDS}, {name}", file=sys.stderr)
            with alone(pair, pairs):
                firsts[name] = firsts.get(name) or the_very_first(*pair)
                own, figures = measure(*pair, seed)
                loads[name] += [under_load(*pair)] if "one host" in name and seed % 2 else []
            answers.append(own)
            for length in LENGTHS if seed else ():
                records[length, name].append(figures[length])
        if any(each != answers[0] for each in answers):
            disagreements.append(answers)

    record_the_run(MODEL, ROUNDS)
    for length, name in itertools.product(LENGTHS, pairs):
        medians = map(milliseconds, zip(*records[length, name], strict=True))
        record(step="first token", tokens=length, servers=name, **dict(zip(FIGURES, medians, strict=True)))
    for name, seconds in firsts.items():
        record(step="with the handshake", tokens=LENGTHS[-1], servers=name, ms=milliseconds([seconds]))
    for name in filter(loads.get, pairs):
        alone_ms, ms = map(milliseconds, zip(*loads[name], strict=True))
        record(
            step=f"{LOAD} prefills at once", tokens=LOAD_TOKENS, servers=name, gpu_alone_ms=alone_ms, ms=ms
        )

    if disagreements:
        sys.exit(f"the decoders disagree: {disagreements}")
    for name, way in [("kvpack on one host", "shared_memory"), ("kvpack over TCP", "nixl")]:
        handed_off = 1 + 2 * len(LENGTHS) * (1 + ROUNDS) + LOAD * len(loads[name])
        pairs[name][1].wait_for_metric(handed_off, "kvpack_peer_requests_total", way=way)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as logs,
        Fleet(lambda name: Path(tempfile.mkdtemp(name, dir=logs))) as fleet,
    ):
        main(fleet)
