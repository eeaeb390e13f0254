"""A shared host buffer between real processes, in the namespaces that containers have. It needs no vLLM."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvpack.vllm.admit import Ranks
from kvpack.vllm.nixl.shared_memory import PeerBuffer

OWNER = """
import json, os, sys, types, torch
from kvpack.vllm.nixl.shared_memory import OwnBuffer
buffer = OwnBuffer(8192)
layer = torch.frombuffer(buffer.memory, dtype=torch.int16)[2048:].view(4, 2, 16, 16)
layer.copy_(torch.arange(2048).view_as(layer))
offer = buffer.describe(types.SimpleNamespace(host_buffers={"a": layer}, rank=0), "engine")
if os.fork():  # as a server may, for a child that outlives it
    print(json.dumps(offer), flush=True)
sys.stdin.read()
"""
READER = """
import ctypes, json, sys, torch
from types import SimpleNamespace
from kvpack.vllm.nixl.shared_memory import PeerBuffer
peer = SimpleNamespace(engine_id="engine", ranks=[SimpleNamespace(shared_buffer=json.loads(sys.argv[1]))])
layer = PeerBuffer(peer, 0).view("a", torch.int16)
print(int(layer.sum()), flush=True)
ctypes.memset(layer.data_ptr(), 0, 1)
"""
EXPECTED = torch.arange(2048, dtype=torch.int16).view(4, 2, 16, 16)
# What `docker run --ipc=host` gives: its own processes, mounts and network, and not even the host's /dev/shm.
CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
CONTAINER += ["sh", "-c", 'mount -t tmpfs none /dev/shm && "$@"', "sh"]
needs_namespaces = pytest.mark.skipif(
    subprocess.run([*CONTAINER, "true"], capture_output=True).returncode != 0,
    reason="this user cannot make namespaces",
)


@contextlib.contextmanager
def owner(*prefix):
    command = [*prefix, sys.executable, "-c", OWNER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, json.loads(process.stdout.readline())


def open_buffer(offer):
    return PeerBuffer(SimpleNamespace(engine_id="engine", ranks=[SimpleNamespace(shared_buffer=offer)]), 0)


def segments():
    return {int(line.split()[1]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]}


@needs_namespaces
def test_one_container_reads_anothers_buffer_and_cannot_write_it():
    with owner(*CONTAINER) as (_, offer):
        command = [*CONTAINER, sys.executable, "-c", READER, json.dumps(offer)]
        reader = subprocess.run(command, capture_output=True, text=True)
        assert reader.stdout.split() == [str(int(EXPECTED.sum()))], reader.stderr
        assert reader.returncode == 128 + signal.SIGSEGV
        assert open_buffer(offer).view("a", torch.int16).equal(EXPECTED)


@needs_namespaces
def test_a_container_with_its_own_ipc_namespace_is_another_host():
    with (
        owner("unshare", "--map-root-user", "--ipc") as (_, offer),
        pytest.raises(LookupError, match="another host"),
    ):
        open_buffer(offer)


def test_nothing_is_left_of_a_killed_server_once_its_reader_lets_go():
    with owner() as (process, offer):
        buffer, segment = open_buffer(offer), json.loads(offer[1])[0]
        process.kill()
        process.wait()
        assert not buffer.is_standing()
        assert buffer.view("a", torch.int16).equal(EXPECTED)
        assert segments() & {offer[0], segment} == {segment}
        del buffer
        assert segment not in segments()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_can_open_neither_the_buffer_nor_its_seal():
    with owner() as (_, offer):
        os.seteuid(65534)
        try:
            with pytest.raises(LookupError, match="another user's"):
                open_buffer(offer)
            for segment in (offer[0], json.loads(offer[1])[0]):
                assert ctypes.CDLL(None).shmat(segment, None, 0o10000) == -1
        finally:
            os.seteuid(0)


@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize("count", [1, 2, 4, 16])
@pytest.mark.parametrize("peer_count", [1, 2, 4, 16])
def test_each_rank_finds_its_own_heads(heads, count, peer_count):
    def held(rank, ranks):
        return list(range(heads))[rank * heads // ranks :][: max(1, heads // ranks)]

    for rank in range(count):
        ranks, own = Ranks(rank, count, peer_count), held(rank, count)
        found = [None] * len(own)
        for share in ranks.shares(len(held(0, peer_count)), len(own), may_repeat=True):
            assert share.peer_rank in ranks.of_peer()
            found[share.ours] = held(share.peer_rank, peer_count)[share.theirs]
        assert found == own


@pytest.mark.parametrize(
    ("peer_count", "theirs", "ours"), [(1, 4, 2), (1, 2, 4), (2, 4, 4), (2, 2, 3), (2, 1, 4)]
)
def test_ranks_of_another_model_do_not_add_up(peer_count, theirs, ours):
    with pytest.raises(ValueError, match="its ranks hold"):
        list(Ranks(0, 1, peer_count).shares(theirs, ours, may_repeat=False))
