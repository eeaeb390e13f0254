"""Unusual arguments that a release took, and so every later one takes."""

import array

import numpy as np
import pytest
from formula import packed, paged, same_bytes

import kvpack
from kvpack.vllm import reshape_and_cache

torch = pytest.importorskip("torch")
ROWS = np.random.default_rng(0).normal(size=(32, 2, 64)).astype(np.float32)


class Wrapper(torch.Tensor):
    """A subclass without memory of its own, as DTensor and torchao's are."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(getattr(arg, "inner", arg) for arg in args), **kwargs or {})


@pytest.mark.parametrize(
    "make",
    [Wrapper, torch.nn.Parameter, torch.Tensor.to_sparse, torch.Tensor.bfloat16, lambda it: it.view(1, 1, 1)],
    ids=["subclass", "parameter", "sparse", "bfloat16", "three axes"],
)
def test_a_scale_in_any_tensor(make):
    assert kvpack.Quantize(make(torch.tensor([0.5]))).key_scale == 0.5


def test_scales_in_a_dtensor():
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        cast = kvpack.Quantize(*(DTensor.from_local(torch.tensor(it), mesh) for it in (0.5, [2.0, 4.0])))
    finally:
        torch.distributed.destroy_process_group()
    assert (cast.key_scale, cast.value_scale) == (0.5, [2, 4])


def store(slots, *scales, tokens=32, wrap=lambda tensor: tensor, **options):
    """The two halves of a `vec` cache, as one fused array."""
    caches = np.zeros((2, 1, 2, 32, 32), np.float32)
    tensors = ROWS[:tokens, :, :32], ROWS[:tokens, :, 32:], *caches
    reshape_and_cache(*map(wrap, tensors), slots, "vec", *scales, **options)
    return np.concatenate(caches, axis=2).reshape(1, 2, 32, 64)


@pytest.mark.parametrize(
    "call",
    [
        lambda: store(memoryview(np.arange(32))),
        lambda: store(array.array("i", range(32))),
        lambda: store([*range(32), None]),
        lambda: store(range(32), None, None),
        lambda: store(range(32), wrap=lambda tensor: [tensor]),
        lambda: store(range(32), wrap=lambda tensor: (torch.from_numpy(tensor),)),
    ],
    ids=["memoryview", "array", "padding", "no scales", "lists of one layer", "tuples of one layer"],
)
def test_reshape_and_cache_takes(call):
    assert same_bytes(call(), packed(paged(ROWS, 32), "vec"))


@pytest.mark.parametrize("slots", [np.array([]), torch.tensor([]), [], None], ids=repr)
def test_an_empty_batch_may_have_placeholders(slots):
    assert not store(slots, None, None, tokens=0, kv_cache_dtype="fp8").any()
