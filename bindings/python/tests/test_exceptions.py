"""What the caller's own code raises during a call reaches the caller as it is."""

from collections import UserList

import numpy as np
import pytest
from formula import random_bits, same_bytes

import kvpack
from kvpack import Cache

SHAPE = (4, 2, 32, 64)


class OwnError(TypeError):
    pass


class LibraryError(Exception):
    pass


def raising(error, method, base=object, **members):
    """A class whose `method` raises `error` the first time only, so that a second try cannot hide a loss."""
    errors = [error]

    def fail(*_, **__):
        raise errors.pop() if errors else AssertionError(f"{method} was tried again")

    is_attribute = method in ("__class__", "dtype", "is_cpu", "__dlpack_c_exchange_api__")
    return type("Raising", (base,), {**members, method: property(fail) if is_attribute else fail})


def pack(cache, blocks=(0,), **options):
    kvpack.pack(cache, blocks, layout="vec", **options)


def convert(cache, dtype=None, **options):
    layouts = (Cache.fused(cache, order="head-major", layout=it, dtype=dtype) for it in ("plain", "vec"))
    kvpack.convert(*layouts, **options)


def one(_):
    return 1


def tensor(kind):
    return pytest.importorskip("torch").zeros(SHAPE).as_subclass(kind)


def torch_base():
    return pytest.importorskip("torch").Tensor


def without_exchange(error):
    meta = raising(error, "__dlpack_c_exchange_api__", type(torch_base()))
    return tensor(meta("Unexchangeable", (torch_base(),), {}))


# Here kvpack expects no refusal from a library, so even the plainest exception is the caller's own.
ARGUMENTS = {
    "block": lambda cache, error: pack(cache, [0, raising(error, "__index__")()]),
    "slot": lambda cache, error: convert(cache, slots=[raising(error, "__index__")()]),
    "count": lambda cache, error: pack(cache, num_tokens=raising(error, "__index__")()),
    "threads": lambda cache, error: pack(cache, threads=raising(error, "__index__")()),
    "item": lambda cache, error: pack(cache, [raising(error, "item", __index__=one, dtype=None)()]),
    "scalar's dtype": lambda cache, error: pack(cache, [raising(error, "dtype", __index__=one)()]),
    "length": lambda cache, error: pack(cache, raising(error, "__len__", UserList)([0])),
    "iteration": lambda cache, error: pack(cache, raising(error, "__iter__", UserList)([0])),
    "class": lambda cache, error: pack(cache, raising(error, "__class__")()),
    "dtype": lambda cache, error: convert(cache, raising(error, "__str__")(), blocks=[0]),
    "cast's name": lambda cache, error: convert(cache, blocks=[0], cast=raising(error, "__repr__", str)()),
    "threads' name": lambda cache, error: pack(cache, threads=raising(error, "__repr__", str)()),
}
TENSORS = {
    "export": lambda cache, error: pack([cache, raising(error, "__dlpack__")()]),
    "export of ids": lambda cache, error: pack(cache, raising(error, "__dlpack__")()),
    "torch's attribute": lambda cache, error: pack([cache, tensor(raising(error, "is_cpu", torch_base()))]),
    "exchange API": lambda cache, error: pack([cache, without_exchange(error)]),
}


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *((place, kind) for place in ARGUMENTS | TENSORS for kind in (KeyboardInterrupt, MemoryError)),
        *((place, kind) for place in ARGUMENTS for kind in (TypeError, OverflowError, OwnError)),
    ],
)
def test_an_exception_passes_through(place, kind):
    cache, error = random_bits(SHAPE), kind("the caller's")
    with pytest.raises(kind) as caught:
        (ARGUMENTS | TENSORS)[place](cache, error)
    assert caught.value is error
    assert same_bytes(cache, random_bits(SHAPE))


@pytest.mark.parametrize("kind", [BufferError, LibraryError])
def test_a_librarys_refusal_is_the_cause(kind):
    error = kind("not today")
    with pytest.raises(ValueError, match=r"^cache: the tensor cannot be shared: not today") as caught:
        pack(raising(error, "__dlpack__")())
    assert caught.value.__cause__ is error


@pytest.mark.parametrize("kind", [TypeError, OwnError])
def test_an_export_that_rejects_keywords_is_asked_without(kind):
    class Ids:
        def __dlpack__(self, **keywords):
            if keywords:
                raise kind("no keywords")
            return np.array([2]).__dlpack__()

    cache, expected = random_bits(SHAPE), random_bits(SHAPE)
    pack(cache, Ids())
    pack(expected, [2])
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("block", [np.zeros(2, int), np.float32(0), np.array(True)], ids=repr)
def test_an_array_that_is_no_integer_is_refused_by_name(block):
    with pytest.raises(TypeError, match=r"^blocks: expected an integer"):
        pack(random_bits(SHAPE), [block])
