"""torch's tensors, and the drop-in for vLLM's op."""

import inspect
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from formula import packed, paged, random_bits, same_bytes

import kvpack
from kvpack.vllm import reshape_and_cache

torch = pytest.importorskip("torch")

SHAPE = (4, 2, 32, 64)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]).numpy()


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2fnuz", "uint8"]
)
@pytest.mark.parametrize("ids", [torch.int32, torch.int64, torch.uint32])
def test_packs_a_view_where_it_lies(dtype, ids):
    pool = torch.from_numpy(random_bits((6, 3, 32, 256), np.uint8)).view(getattr(torch, dtype))
    expected = bits(pool).copy()
    expected[[5, 1], 1:] = packed(expected[[5, 1], 1:], "vec")
    kvpack.pack(pool[1::2, 1:], torch.tensor([2, 7, 0], dtype=ids)[::2], layout="vec")
    assert same_bytes(bits(pool), expected)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor * 1, torch.nn.Parameter], ids=["result", "parameter"])
def test_a_source_and_its_scales_may_require_grad(wrap):
    source, scales = (
        wrap(torch.ones(SHAPE, requires_grad=True)),
        wrap(torch.tensor([0.5, 2.0], requires_grad=True)),
    )
    cache = torch.zeros(SHAPE, dtype=torch.float8_e4m3fnuz)
    caches = (kvpack.Cache.fused(tensor, order="head-major") for tensor in (source, cache))
    kvpack.convert(*caches, range(4), cast=kvpack.Quantize(scales, scales))
    assert torch.equal(cache.float(), source / scales[:, None, None])


class WithoutExchangeApi(torch.Tensor):
    """As in releases of torch from before DLPack 1.0."""

    __dlpack_c_exchange_api__ = None

    def __dlpack__(self, stream=None):
        return torch.utils.dlpack.to_dlpack(self)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda tensor: tensor.as_subclass(WithoutExchangeApi), id="old torch"),
        pytest.param(lambda tensor: torch.nn.Parameter(tensor, requires_grad=False), id="parameter"),
        pytest.param(torch.inference_mode()(torch.clone), id="inference mode"),
    ],
)
def test_kinds_of_tensor(wrap):
    plain = torch.randn(SHAPE)
    cache = wrap(plain.clone())
    kvpack.pack(cache, range(4))
    assert same_bytes(cache.numpy(), packed(plain.numpy(), "vec"))


def test_a_lazy_clone_does_not_write_through():
    original = torch.randn(SHAPE)
    before, clone = original.clone(), original._lazy_clone()
    kvpack.pack(clone, range(4))
    assert torch.equal(original, before)
    assert same_bytes(clone.numpy(), packed(before.numpy(), "vec"))


def with_storage_of(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


BAD_LAYERS = {
    "on meta": (lambda tensor: tensor.to("meta"), ValueError),
    "requires grad": (lambda tensor: tensor.requires_grad_(), ValueError),
    "negative bit": (torch._neg_view, ValueError),
    "cannot be shared": (lambda tensor: tensor.to_sparse(), ValueError),
    "its storage has 25": (lambda tensor: with_storage_of(tensor, 100), ValueError),
    "its storage has 0": (lambda tensor: with_storage_of(tensor[1:], 0), ValueError),
    "storage": (lambda tensor: torch._efficientzerotensor(SHAPE)[1:], ValueError),
    "its storage has 12287": (lambda tensor: with_storage_of(tensor[1:], tensor.nbytes - 1), ValueError),
    "block stride is 0": (lambda tensor: tensor[:1].expand(SHAPE), ValueError),
    "unsupported dtype complex64": (lambda tensor: tensor.cfloat().conj(), TypeError),
    "unsupported dtype bool": (lambda tensor: tensor.bool(), TypeError),
}


class Subclass(torch.Tensor):
    """Its methods are looked up by name, where those of a plain tensor are remembered."""


@pytest.mark.parametrize("cause", ["on meta", "requires grad", "negative bit", "its storage has 25"])
def test_a_subclass_is_checked_too(cause):
    with pytest.raises(ValueError, match=cause):
        kvpack.pack(BAD_LAYERS[cause][0](torch.randn(SHAPE).as_subclass(Subclass)), [0])


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("first_block", [0, 1])
def test_a_fake_tensor_is_refused(first_block):
    with pytest.importorskip("torch._subclasses").FakeTensorMode():
        fake = torch.empty(SHAPE)[first_block:]
    with pytest.raises(ValueError, match=r"its storage has 0|cannot be shared"):
        kvpack.pack(fake, [0])


def test_memory_outlives_a_tensor_that_lets_go_of_it():
    first = torch.randn(SHAPE)
    storage, was_alive = weakref.ref(first.untyped_storage()), []

    class Second:
        def __dlpack__(self, **options):
            first.set_()
            was_alive.append(storage() is not None)
            return np.zeros(SHAPE, np.float32).__dlpack__(**options)

    kvpack.pack([first, Second()], [0])
    assert was_alive == [True]
    assert storage() is None


@pytest.mark.parametrize("cause", BAD_LAYERS)
def test_a_bad_last_layer_leaves_the_first_alone(cause):
    spoil, exception = BAD_LAYERS[cause]
    first = torch.randn(SHAPE)
    before, last = first.clone(), spoil(torch.randn(SHAPE))
    with pytest.raises(exception, match=f"^layer 1: .*{cause}"):
        kvpack.pack([first, last], [0])
    assert torch.equal(first, before)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_mapped_file_is_packed_only_if_it_is_writable(tmp_path):
    plain, path = random_bits(SHAPE, np.int16), tmp_path / "cache.npy"
    np.save(path, plain)
    with pytest.raises(ValueError, match="read-only"):
        kvpack.pack(torch.from_numpy(np.load(path, mmap_mode="r")), [0], layout="vec")
    kvpack.pack(torch.from_numpy(np.load(path, mmap_mode="r+")), range(4), layout="vec")
    assert same_bytes(np.load(path), packed(plain, "vec"))


@pytest.mark.parametrize("mask", [torch.tensor([True, False]), list(torch.tensor([True, False]))], ids=repr)
def test_a_mask_is_not_block_ids(mask):
    with pytest.raises(TypeError, match="bool"):
        kvpack.pack(torch.zeros(SHAPE), mask)


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.bfloat16, torch.Tensor.squeeze])
def test_a_scale_may_be_a_tensor(make):
    assert kvpack.Quantize(make(torch.tensor([0.5]))).key_scale == 0.5


def op_arguments(cache_dtype=torch.bfloat16, **changes):
    """As vLLM passes them: slices of one projection, and interleaved halves of one cache."""
    cache = torch.zeros(SHAPE, dtype=cache_dtype)
    _, key, value = (half.unflatten(1, (2, 32)) for half in torch.randn(40, 192).bfloat16().chunk(3, dim=1))
    key_cache, value_cache = cache.view(4, 2, 64, 32).chunk(2, dim=2)
    slots = torch.tensor([*range(60, 97), -1, 3, 3])
    arguments = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
    return cache, {**arguments, "slot_mapping": slots, "isa": "vec", **changes}


def written(keys, values, layout):
    rows = bits(torch.cat([keys, values], dim=-1))
    cache = np.zeros((128, 2, 64), rows.dtype)
    cache[60:97], cache[3] = rows[:37], rows[39]
    return packed(paged(cache, 32), layout)


@pytest.mark.parametrize(("isa", "layout"), [("vec", "vec"), ("vec16", "vec"), ("amx", "amx")])
@pytest.mark.parametrize("padding", [0, 2])
def test_reshape_and_cache(isa, layout, padding):
    cache, arguments = op_arguments(isa=isa, k_scale=3.0)
    arguments["slot_mapping"] = torch.nn.functional.pad(arguments["slot_mapping"], (0, padding))
    reshape_and_cache(**arguments)
    assert same_bytes(bits(cache), written(arguments["key"], arguments["value"], layout))


@pytest.mark.parametrize(
    ("name", "dtype", "isa", "layout"),
    [
        ("fp8", torch.float8_e4m3fn, "vec", "vec"),
        ("fp8_e4m3", torch.float8_e4m3fn, "amx_fp8", "amx-fp8"),
        ("fp8_e5m2", torch.float8_e5m2, "amx", "amx"),
    ],
)
def test_reshape_and_cache_quantizes(name, dtype, isa, layout):
    cache, arguments = op_arguments(torch.uint8, isa=isa, k_scale=0.5, v_scale=4.0, kv_cache_dtype=name)
    reshape_and_cache(**arguments)
    keys, values = (arguments["key"] / 0.5).to(dtype), (arguments["value"] / 4).to(dtype)
    assert same_bytes(bits(cache), written(keys, values, layout))


def test_reshape_and_cache_for_neon():
    cache, arguments = op_arguments(isa="neon")
    reshape_and_cache(**arguments)
    layout = "bfmmla" if kvpack.vllm_layout("bf16", block_size=32, key_dim=32) == "bfmmla" else "vec"
    assert same_bytes(bits(cache), written(arguments["key"], arguments["value"], layout))


@pytest.mark.parametrize("options", [{}, {"requires_grad": True}], ids=str)
def test_reshape_and_cache_of_no_tokens(options):
    nothing = torch.zeros(0, 2, 32, dtype=torch.bfloat16, **options)
    cache, arguments = op_arguments(key=nothing, value=nothing)
    reshape_and_cache(**arguments)
    assert not cache.any()


@pytest.mark.parametrize(
    ("changes", "exception", "cause"),
    [
        ({"isa": "sse"}, ValueError, "unknown isa"),
        ({"kv_cache_dtype": "int4"}, ValueError, "unknown kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "cannot hold fp8-e4m3"),
        ({"cache_dtype": torch.uint8}, TypeError, "cannot convert bf16"),
        ({"cache_dtype": torch.float16}, TypeError, "cannot convert bf16 to f16"),
        ({"cache_dtype": torch.uint8, "kv_cache_dtype": "fp8", "v_scale": 0}, ValueError, "value scale is 0"),
        ({"slot_mapping": torch.arange(89, 129)}, IndexError, "slot 128"),
        ({"slot_mapping": torch.arange(39)}, ValueError, "39 slots for 40 tokens"),
        ({"key": torch.zeros(40, 64)}, ValueError, "key has 2 axes"),
        ({"key": None}, TypeError, "key: expected a torch tensor"),
        (
            {"value_cache": torch.zeros(SHAPE, requires_grad=True)},
            ValueError,
            "^value_cache: .*requires grad",
        ),
        ({"slot_mapping": torch.zeros(40)}, TypeError, "^slot_mapping: expected an int32"),
        ({"key_cache": torch.zeros(2, 32, 32)}, ValueError, "key_cache has 3 axes"),
        (
            dict.fromkeys(["key", "value"], torch.zeros(40, 3, 32)),
            ValueError,
            "3 heads but the caches have 2",
        ),
    ],
)
def test_reshape_and_cache_refuses(changes, exception, cause):
    cache, arguments = op_arguments(**changes)
    with pytest.raises(exception, match=cause) as caught:
        reshape_and_cache(**arguments)
    assert not cache.any()
    assert not re.search("cast=|dtype=|heads=", str(caught.value)), "these are convert's arguments"


def test_reshape_and_cache_marks_only_the_caches_as_written():
    cache, arguments = op_arguments()
    reshape_and_cache(**arguments)
    assert cache._version > 0
    assert arguments["key"]._version == 0


def test_each_layers_scales_get_their_own_plan():
    """There are more than are kept, and they come round in both directions."""
    cache, arguments = op_arguments(torch.uint8, kv_cache_dtype="fp8")
    for scale in [*range(1, 1100), *range(1100, 0, -1)]:
        reshape_and_cache(**arguments, v_scale=scale)
        values = arguments["value"].float() * (1 / torch.tensor(float(scale)))
        halves = (half.to(torch.float8_e4m3fn) for half in (arguments["key"], values))
        assert same_bytes(bits(cache), written(*halves, "vec")), scale


def test_reshape_and_cache_has_vllms_signature():
    parameters = inspect.signature(reshape_and_cache).parameters
    assert list(parameters)[:6] == ["key", "value", "key_cache", "value_cache", "slot_mapping", "isa"]
    defaults = [(name, parameter.default) for name, parameter in parameters.items()][6:]
    assert defaults == [("k_scale", 1.0), ("v_scale", 1.0), ("kv_cache_dtype", "auto")]
