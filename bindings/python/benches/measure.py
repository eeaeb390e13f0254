"""What the benchmarks share: interleaved timing, and naming the machine."""

import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)
# Sets a run up, and gives the seconds that the run itself took.
Trial = Callable[[], float]


class MismatchError(Exception):
    """A benchmark produced the wrong bytes."""


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(trials: Mapping[Name, Trial], rounds: int) -> dict[Name, float]:
    """Runs each trial once a round, in a fresh order, after a round of warming up."""
    samples: dict[Name, list[float]] = {name: [] for name in trials}
    for _ in range(rounds + 1):
        for name in random.sample(list(trials), len(trials)):
            samples[name].append(trials[name]())
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_name() -> str:
    """With the family and model, because a virtual machine's name for its CPU often says little."""
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
