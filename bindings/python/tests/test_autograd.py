"""torch learns of every write, so `backward()` raises where its gradient would be wrong."""

import pytest
from test_process import run

import kvpack
from kvpack import Cache

torch = pytest.importorskip("torch")

SHAPE = (4, 2, 32, 64)


class Saved:
    """Tensors that autograd has each saved for a gradient."""

    def __init__(self, count):
        self.tensors = [torch.randn(SHAPE) for _ in range(count)]
        self.losses = [(torch.ones(SHAPE, requires_grad=True) * tensor).sum() for tensor in self.tensors]

    def stale(self):
        return [is_stale(loss) for loss in self.losses]


def is_stale(loss):
    try:
        loss.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


def fused(layers, layout="plain"):
    return Cache.fused(layers, order="head-major", layout=layout)


@pytest.mark.parametrize("function", [kvpack.pack, kvpack.unpack])
def test_every_layer_is_marked_through_its_views(function):
    saved = Saved(3)
    whole, sliced, detached = saved.tensors
    function([whole, torch.randn(SHAPE).numpy(), sliced[1:], detached.detach()], [0], layout="vec")
    assert saved.stale() == [True] * 3


@pytest.mark.parametrize("request_", [{"blocks": [1]}, {"slots": [5]}], ids=repr)
def test_keys_and_values_are_marked_but_not_the_source(request_):
    saved = Saved(4)
    source, destination = (Cache.split(*saved.tensors[at : at + 2], order="head-major") for at in (0, 2))
    kvpack.convert(source, destination, **request_)
    assert saved.stale() == [False, False, True, True]


def test_in_place_the_source_is_written_too():
    saved = Saved(1)
    (cache,) = saved.tensors
    kvpack.convert(fused(cache), fused(cache.numpy(), "vec"), [0])
    assert saved.stale() == [True]


def test_a_refusal_marks_nothing():
    saved = Saved(2)
    with pytest.raises(IndexError, match="layer 1"):
        kvpack.pack([saved.tensors[0], saved.tensors[1][:1]], [1])
    assert saved.stale() == [False, False]


@pytest.mark.parametrize("inference_mode", [False, True])
def test_an_inference_tensor_does_not_hide_the_others(inference_mode):
    saved, uncounted = Saved(1), torch.inference_mode()(torch.randn)(SHAPE)
    before = uncounted.clone()
    with torch.inference_mode(inference_mode):
        kvpack.pack([uncounted, *saved.tensors], [0])
    assert saved.stale() == [True]
    assert not torch.equal(uncounted, before)


TAKES_ONE_TENSOR = """
def increment(tensor):
    raise RuntimeError("increment_version expect a Tensor as input")
torch._C._increment_version = increment
"""


@pytest.mark.parametrize(
    "age", ["del torch._C._increment_version", TAKES_ONE_TENSOR], ids=["none", "no list"]
)
def test_a_torch_that_cannot_mark_a_list(age):
    run(f"""
import kvpack, torch
from test_autograd import SHAPE, Saved
{age}
saved = Saved(1)
expected = packed(saved.tensors[0].numpy(), "vec")
kvpack.pack([torch.inference_mode()(torch.randn)(SHAPE), *saved.tensors], range(4))
assert saved.stale() == [True]
assert same_bytes(saved.tensors[0].numpy(), expected)
""")
