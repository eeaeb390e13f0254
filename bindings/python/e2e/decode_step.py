"""The time of a decoder's whole step, with vLLM's attention and with kvpack's, in servers that take turns.

As `gpu-step`, a GPU prefills eight requests of 9,000 tokens for a decoder on 8 cores. As `step`, a server
with four of the model's layers prefills eight of 4,000 for itself. Further arguments name the caches' types.
It prints a record for benches/records, whose times are medians in milliseconds.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from client import answer_of, decode, post, prefill
from first_token import CORES, alone, milliseconds, preload_tcmalloc, record, record_the_run
from fleet import GPU_PYTHON, Fleet, Spec, on_a_gpu
from models import CONFIGS, random_prompt

MODEL, LENGTH = ("qwen3-0.6b", 9000) if GPU_PYTHON else ("qwen3-0.6b-in-part", 4000)
HANDS_OFF = sys.argv[1] == "gpu-step"
REQUESTS, STEPS, ROUNDS = 8, 20, 3 if GPU_PYTHON else 7
BYTES = {"bf16": 2, "fp16": 2, "bf16-fp8": 1}
LOADS = {"long": (REQUESTS, LENGTH), "short": (REQUESTS, 10), "one": (1, 100)}
SUM = """
import time, torch
numbers = torch.ones(1 << 29)
def once(): start = time.perf_counter(); numbers.sum(); return time.perf_counter() - start
print(numbers.nbytes / sorted(once() for _ in range(7))[3])
"""


def prompts(load):
    requests, length = LOADS[load]
    return [random_prompt(length, seed) for seed in range(requests)]


def seconds(server, prompts, max_tokens, salt):
    start = time.perf_counter()
    reply = post(server, prompts, salt, max_tokens=max_tokens)
    assert reply.ok, reply.text
    return time.perf_counter() - start


def step(server, load):
    """The prompts are in the prefix cache, and what is left of their prefill cancels out."""
    few, many = (seconds(server, prompts(load), 2 + steps, load) for steps in (0, STEPS))
    return (many - few) / STEPS


def fill(decoder, gpu):
    """Fills the prefix cache, and gives each long request's first logprob."""
    for load in ("short", "one"):
        seconds(decoder, prompts(load), 2, load)
    tickets = ((prompt, gpu and prefill(gpu, prompt, "long")) for prompt in prompts("long"))
    return [answer_of(decode(decoder, *each, "long", max_tokens=2)).logprobs[0] for each in tickets]


def sum_speed():
    command = ["taskset", "-c", ",".join(map(str, CORES)), sys.executable, "-c", SUM]
    return float(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": str(len(CORES))}))


def token_bytes(dtype):
    config = CONFIGS[MODEL]
    return config["num_hidden_layers"] * config["num_key_value_heads"] * 2 * config["head_dim"] * BYTES[dtype]


def specs_of(dtype):
    """The prefill server, if there is one, and each decoder."""
    options = {"model": MODEL, "max_tokens": 9216, "is_timed": True}
    mib = (REQUESTS + 1) * (LENGTH + 500) * token_bytes(dtype) >> 20
    decoder = Spec(
        "decode", dtype, cores=CORES, cache_mib=mib, connector="NixlConnector" * HANDS_OFF, **options
    )
    decoders = {"vLLM": replace(decoder, attention="off"), "kvpack": decoder}
    return [on_a_gpu(dtype, cache_mib=3072, **options)] * HANDS_OFF, decoders


def measure(fleet, dtype):
    gpus, specs = specs_of(dtype)
    servers = fleet(*specs.values(), *gpus)
    gpu, decoders = servers[-1] if gpus else None, dict(zip(specs, servers, strict=False))
    everyone, times = {"all": servers}, defaultdict(list)
    logprobs, floors = {}, []
    for name, decoder in decoders.items():
        assert ("kvpack's attention decodes" in decoder.log) == (name != "vLLM"), decoder.log
        with alone([decoder, gpu], everyone):
            logprobs[name] = fill(decoder, gpu)
        errors = [abs(a - b) for a, b in zip(logprobs[name], logprobs["vLLM"], strict=True)]
        assert statistics.mean(errors) < 0.1, logprobs
    for turn in range(ROUNDS):
        for name, decoder in decoders.items():
            with alone([decoder], everyone):
                for load in LOADS:
                    times[name, load].append(step(decoder, load))
                if not gpu:
                    times[name, "prefill"].append(seconds(decoder, prompts("long")[0], 1, f"prefill {turn}"))
        with alone([], everyone):
            floors.append(sum_speed())
    fleet.close()

    for name in decoders:
        figures = {f"{load}_ms": milliseconds(each) for (whose, load), each in times.items() if whose == name}
        reading = REQUESTS * LENGTH * token_bytes(dtype) / (figures["long_ms"] - figures["short_ms"]) * 1e3
        figures["gb_per_s"] = round(reading / 1e9, 1)
        figures["of_a_sum"] = round(reading / statistics.median(floors), 2)
        record(step="decode step", requests=REQUESTS, tokens=LENGTH, cache=dtype, attention=name, **figures)


def main(fleet):
    preload_tcmalloc()
    record_the_run(MODEL, ROUNDS)
    for dtype in sys.argv[2:] or BYTES:
        measure(fleet, dtype)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as logs,
        Fleet(lambda name: Path(tempfile.mkdtemp(name, dir=logs))) as fleet,
    ):
        main(fleet)
