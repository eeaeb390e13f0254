"""A prefill server in a container of its own, which one decoder reads through shared memory."""

from pathlib import Path

from client import answer_of, ask, decode
from fleet import Spec, on_a_gpu
from models import random_prompt
from test_stores import BESIDE_A_STORE, ON_A_STORE


def buffers():
    """How many processes are attached to each segment that is large enough to be one."""
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return {row[1]: int(row[6]) for row in rows if int(row[3]) >= 128 << 20}


def test_two_containers(fleet):
    others, near = buffers().keys(), Spec("decode", "bf16", model="dense", is_contained=True)
    source = on_a_gpu("bf16", model="dense", block_size=32, chunk=100, is_contained=True)
    fleet.start(source, near, BESIDE_A_STORE, ON_A_STORE)  # the last for the next scenario, while these start
    source, near, far = fleet(source, near, BESIDE_A_STORE)
    for length, salt in [(97, None), (300, "shared"), (420, "shared")]:
        assert ask(source, near, random_prompt(length), salt) == ask(source, far, random_prompt(length), salt)
    near.wait_for_metric(3, "kvpack_peer_requests_total", way="shared_memory")
    far.wait_for_metric(3, "kvpack_peer_requests_total", way="nixl")
    assert near.metric("prefix_cache_hits_total") == 256
    assert near.metric("nixl_bytes_transferred_count") == 0
    (buffer,) = buffers().keys() - others
    assert buffers()[buffer] == 2

    source.stop(at_once=True)
    near.wait_until(lambda: buffer not in buffers())
    assert answer_of(decode(near, random_prompt(50), None)) == answer_of(decode(far, random_prompt(50), None))
    near.stop(at_once=True)  # `unshare` does not pass a signal on
    fleet.stop(source.spec, near.spec)
