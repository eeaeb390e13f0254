"""Records a request's calls to kvpack with their CPU time on each core, or how long the connector takes."""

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


def time_the_scheduler(connector):
    """The three stretches of a hand-off in which a ticket is issued or checked, with any steps between."""
    starts = {}

    def stretch(name, method, begins=lambda *_: True, ends=lambda *_: True):
        stock = getattr(connector, method)

        def replacement(*args):
            if begins(*args):
                starts.setdefault(name, time.perf_counter())
            result = stock(*args)
            if ends(*args) and name in starts:
                seconds = time.perf_counter() - starts.pop(name)
                if switched_on("checked"):
                    record("checked", {name: seconds})
            return result

        setattr(connector, method, replacement)

    def is_reported(output):
        return output.finished_recving

    stretch("issue", "request_finished_all_groups")
    stretch("before", "on_new_request", ends=lambda *_: False)
    stretch("before", "update_state_after_alloc", begins=lambda *_: False)
    stretch("after", "update_connector_output", begins=is_reported, ends=is_reported)


def time_a_store(connector):
    """The worker's calls in which blocks can move."""

    def timed(method):
        def replacement(*args, **kwargs):
            start, result = time.perf_counter(), method(*args, **kwargs)
            if (seconds := time.perf_counter() - start) > 50e-6 and switched_on("stored"):
                record("stored", seconds)
            return result

        return replacement

    names = "bind_connector_metadata start_load_kv wait_for_layer_load save_kv_layer wait_for_save"
    for name in [*names.split(), "get_transfer_results"]:
        setattr(connector, name, timed(getattr(connector, name)))


def time_the_worker():
    """The time in the connector's two calls of each step, and the part of it in which NIXL moves bytes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnectorWorker

    seconds, workers = collections.Counter(), []

    def timed(owner, name, account):
        method = getattr(owner, name)

        def replacement(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[account] += time.perf_counter() - start
            if name == "get_transfer_results" and result.finished_recving and switched_on("blocked"):
                record("blocked", seconds)
            if name == "get_transfer_results" and (
                result.finished_recving or not workers[0]._recving_metadata
            ):
                seconds.clear()
            return result

        setattr(owner, name, replacement)

    def create_connector(*args, **kwargs):
        """The instance's methods, so that kvpack's overrides are timed too."""
        connector = create(*args, **kwargs)
        if not hasattr(connector, "connector_scheduler"):
            time_a_store(connector)
        elif connector.connector_scheduler:
            time_the_scheduler(connector)
        else:
            workers.append(connector.connector_worker)
            timed(connector, "start_load_kv", "connector")
            timed(connector, "get_transfer_results", "connector")
        return connector

    create, KVConnectorFactory.create_connector = KVConnectorFactory.create_connector, create_connector
    for name in ("_read_blocks", "_pop_done_transfers", "_get_new_notifs"):
        timed(NixlConnectorWorker, name, "nixl")
