"""Where memory runs out, a call raises before its first write, and the interpreter lives."""

import pytest
from test_process import run

CAPPED = """
import contextlib, resource, kvpack, pytest
from kvpack import Cache

@contextlib.contextmanager
def capped(spare):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
"""


def test_scratch_that_cannot_be_allocated():
    """In place, an unpaged token-major layer needs scratch as large as itself. Only the first's fits."""
    script = """
layers = [random_bits((tokens, 8, 256)) for tokens in (32, 16384)]
before = [layer.copy() for layer in layers]
source = Cache.fused(layers, order="token-major")
destination = Cache.fused([layer.reshape(8, -1, 256) for layer in layers], order="head-major")
for threads in (1, 2, "openmp"):
    with capped(8 << 20), pytest.raises(MemoryError, match="^layer 1: cannot allocate"):
        kvpack.convert(source, destination, [0], threads=threads)
    assert all(map(same_bytes, layers, before))

kvpack.convert(source, destination, [0])
assert all(np.array_equal(new.reshape(8, -1, 256), old.swapaxes(0, 1)) for new, old in zip(layers, before))
"""
    run(CAPPED + script)


def test_ids_that_outrun_their_length():
    script = """
import collections, itertools

class Endless(collections.UserList):
    def __iter__(self):
        return itertools.repeat(0)

cache = random_bits((1, 1, 32, 64))
with capped(8 << 20), pytest.raises(ValueError, match="too many"):
    kvpack.pack(cache, Endless(), layout="vec")
"""
    run(CAPPED + script)


def test_a_scale_for_each_of_a_million_heads():
    script = """
heads = 1 << 20
source, result = np.ones((1, heads, 1, 2), np.uint8), np.zeros((1, heads, 1, 2), np.float32)
caches = Cache.fused(source, order="head-major", dtype="fp8-e4m3"), Cache.fused(result, order="head-major")
cast = kvpack.Dequantize(np.arange(1.0, heads + 1))
for spare in (64 << 20, 1 << 30):
    with capped(spare), pytest.raises(MemoryError, match="cannot allocate"):
        kvpack.convert(*caches, [0], cast=cast)
assert not result.any()
with pytest.raises(ValueError, match="at most 1048576"):
    kvpack.Dequantize([[1] * 2048] * 2048)
"""
    run(CAPPED + script)


def test_ten_million_layers_are_past_a_stated_limit():
    script = """
layers = [random_bits((1, 1, 32, 64))] * 10_000_000
with capped(64 << 20), pytest.raises(ValueError, match="4096"):
    kvpack.pack(layers, [0], layout="vec")
"""
    run(CAPPED + script)


def test_millions_of_slots_to_a_device():
    pytest.importorskip("torch")
    script = """
import stand_in_device, torch
from kvpack._device import direct

torch.set_num_threads(1)
slots, source = torch.arange(1 << 22).flip(0), torch.ones(1 << 22, 1, 2)
cache = stand_in_device.to_device(torch.zeros(1 << 16, 1, 64, 2))
caches = Cache.fused(source, order="token-major"), Cache.fused(cache, order="head-major")
direct.can_run = lambda device: True
for backend in (None, "portable"):
    with stand_in_device.installed(), capped(100 << 20), pytest.raises(MemoryError):
        stand_in_device.pin(source)
        kvpack.convert(*caches, slots=slots, backend=backend)
    assert not cache.cpu().any()
"""
    run(CAPPED + script)


def test_the_plans_of_staged_layers_are_provided_for():
    """Each layer's scales need tables of their own, which the staged way builds only as it runs."""
    pytest.importorskip("torch")
    script = """
import stand_in_device, torch

torch.set_num_threads(1)
codes = torch.ones(80, 2, 64, 4, 8).to(torch.float8_e4m3fn)
source = Cache.fused(list(stand_in_device.to_device(codes)), order="head-major")
result, outcomes = torch.zeros(codes.shape), set()
for spare in [200, *range(4, 56, 4)]:
    cast = kvpack.Dequantize(torch.rand(80, 64) + 1)
    with stand_in_device.installed(), contextlib.suppress(MemoryError), capped(spare << 20):
        kvpack.convert(source, Cache.fused(list(result), order="head-major"), [0, 1], cast=cast)
    outcomes.add(int(result.flatten(1).any(1).sum()))
    result.zero_()
assert outcomes == {0, 80}, outcomes
"""
    run(CAPPED + script)
