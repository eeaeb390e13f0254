"""Where memory runs out, a call raises before its first write, and the interpreter lives."""

from test_process import run

CAPPED = """
import contextlib, resource, kvpack, pytest
from kvpack import Cache

@contextlib.contextmanager
def capped(spare):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    yield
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
