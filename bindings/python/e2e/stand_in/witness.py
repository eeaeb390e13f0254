"""Records a request's calls to kvpack with their CPU time on each core, and the questions on tickets."""

import collections
import contextlib
import json
import os
import time
from pathlib import Path

import kvpack

from . import switched_on


def record(name, entry):
    with (Path(os.environ["STAND_IN_DIR"]) / name).open("a") as records:
        records.write(json.dumps(entry) + "\n")


def nanoseconds_by_core():
    """The CPU time so far of this process's threads that are bound to one core."""
    times = collections.Counter()
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # it has just ended
            core, *others = os.sched_getaffinity(thread)
            if not others:
                times[core] += time.clock_gettime_ns(~thread << 3 | 6)  # Linux's id for a thread's CPU clock
    return times


def watch(name):
    function = getattr(kvpack, name)

    def watched(*args, **kwargs):
        if not switched_on("calls") or kwargs.get("threads") != "openmp":  # or the comparison with vLLM's op
            return function(*args, **kwargs)
        # The calling thread's own clock leaves out the cost of reading the others'.
        before, own_before = nanoseconds_by_core(), time.thread_time_ns()
        function(*args, **kwargs)
        own, times = time.thread_time_ns() - own_before, nanoseconds_by_core() - before
        caller_cores = sorted(os.sched_getaffinity(0))
        call = {
            "function": name,
            "num_tokens": kwargs.get("num_tokens"),
            "caller_cores": caller_cores,
            "caller_ns": own,
            "other_cores_ns": sum(ns for core, ns in times.items() if core not in caller_cores),
        }
        record("calls", call)

    setattr(kvpack, name, watched)


def watch_the_ledger():
    from kvpack.vllm.tickets.ledger import Ledger

    def answer(ledger, question):
        held = stock(ledger, question)
        if switched_on("questions"):
            record("questions", {"verb": question.verb, "is_held": bool(held[0])})
        return held

    stock, Ledger.answer = Ledger.answer, answer
