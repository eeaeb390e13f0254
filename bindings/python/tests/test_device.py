"""Tensors on an accelerator, byte for byte against the scalar reference.

With a CUDA GPU these run on it. Without one they run on a stand-in, with Triton's interpreter for the direct
way. `KVPACK_DEVICE_CASES` sets how many cases are generated.
"""

import collections
import contextlib
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import kvpack
from kvpack import Cache

torch = pytest.importorskip("torch")
device_cases = pytest.importorskip("device_cases")
stand_in = pytest.importorskip("stand_in_device")
direct = pytest.importorskip("kvpack._device.direct")
staged = pytest.importorskip("kvpack._device.staged")

IS_REAL = torch.cuda.is_available()
SEEDS = range(int(os.environ.get("KVPACK_DEVICE_CASES", 60)))
SHAPE = (4, 2, 32, 64)

on_device = torch.Tensor.cuda if IS_REAL else stand_in.to_device
pinned = torch.Tensor.pin_memory if IS_REAL else stand_in.pin
pageable = torch.clone

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's arithmetic on NaN


@pytest.fixture(autouse=True)
def ways(monkeypatch):
    """Installs the stand-in if it is needed, and counts the batches that go each way."""
    taken = collections.Counter()
    monkeypatch.setattr("kvpack._device.taken", taken)
    if not IS_REAL:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(direct, "can_run", lambda device: True)
    with contextlib.nullcontext() if IS_REAL else stand_in.installed():
        yield taken
    assert stand_in.is_idle()


def directions(host):
    return [(on_device, host), (host, on_device), (on_device, on_device)]


def fused(layers, layout="plain"):
    return Cache.fused(layers, order="head-major", layout=layout)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_direct_way(ways, seed):
    pytest.importorskip("triton")
    case = device_cases.generated(seed)
    expected = case.expected()
    for places in directions(pinned)[: 3 if seed % 4 == 0 else 2]:
        assert torch.equal(case.run(places), expected), case
    has_long_tiles = any(it.layout != "plain" and it.shape[2] > 256 for it in (case.source, case.destination))
    assert set(ways) <= {"staged" if has_long_tiles else "direct"}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_staged_way(ways, monkeypatch, seed):
    monkeypatch.setattr(staged, "_PIECE_BYTES", 1 << 14 if seed % 2 else staged._PIECE_BYTES)
    case = device_cases.generated(seed)
    expected = case.expected()
    for backend in kvpack.backends():
        for places in directions(pageable) if kvpack.enable_backend(backend.name).available else []:
            assert torch.equal(case.run(places, backend=backend.name, threads=2), expected), case
    assert set(ways) <= {"staged"}


@pytest.mark.parametrize("dtypes", device_cases.CASTS, ids=str)
def test_every_bit_pattern_of_every_cast(ways, dtypes):
    pytest.importorskip("triton")
    case = device_cases.every_pattern(*dtypes)
    expected = case.expected()
    assert torch.equal(case.run((on_device, pinned)), expected)
    assert torch.equal(case.run((pageable, on_device)), expected)
    assert ways == {"direct": 1, "staged": 1}


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_moves_within_one_cache(seed):
    case = device_cases.within(seed)
    assert torch.equal(case.run([on_device]), case.expected()), case


def test_a_device_tensor_may_carry_another_types_bits():
    numbers, widened = torch.randn(SHAPE).bfloat16(), torch.zeros(SHAPE)
    state = Cache.fused(on_device(numbers.view(torch.float16)), order="head-major", dtype="bf16")
    kvpack.convert(state, fused(widened), range(len(numbers)), cast="round")
    assert torch.equal(widened, numbers.float())


def test_layers_may_differ_in_device_and_shape(ways):
    sources = [torch.randn(4, heads, 32, 64) for heads in (2, 1, 2, 2, 1)]
    expected, found = ([torch.zeros_like(layer) for layer in sources] for _ in range(2))
    kvpack.convert(fused(sources), fused(expected, "vec"), [3, 1])
    sources = [layer if index == 2 else on_device(layer) for index, layer in enumerate(sources)]
    kvpack.convert(fused(sources), fused(found, "vec"), on_device(torch.tensor([3, 1])))
    assert all(map(torch.equal, found, expected))
    assert ways == {"staged": 2}


def test_a_source_on_the_host_is_read_after_what_is_queued():
    contents, host, destination = (
        torch.randn(SHAPE),
        pinned(torch.zeros(SHAPE)),
        on_device(torch.zeros(SHAPE)),
    )
    host.copy_(on_device(contents), non_blocking=True)
    with torch.device("meta"):  # nor may a default device matter
        kvpack.convert(fused(host), fused(destination), range(4), backend="portable")
    assert torch.equal(destination.cpu(), contents)


def test_a_kernel_that_cannot_run_leaves_the_work_to_the_staged_way(ways, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("kvpack._device.kernel.move", None)
    monkeypatch.setattr(direct, "_starts", {})
    case = device_cases.every_pattern(*device_cases.CASTS[0])
    with pytest.warns(UserWarning, match="takes the staged way"):
        assert torch.equal(case.run((on_device, pinned)), case.expected())
    assert ways == {"staged": 1}


def test_a_write_is_known_to_autograd_and_a_source_may_require_grad():
    source, destination = on_device(torch.randn(SHAPE)).requires_grad_(), on_device(torch.zeros(SHAPE))
    version = destination._version
    kvpack.convert(fused(source), fused(destination), range(4), backend="portable")
    assert torch.equal(destination.cpu(), source.detach().cpu())
    assert destination._version > version


REFUSALS = {
    "cuda:0: kvpack converts in place only": lambda gpu, _: kvpack.pack(gpu, [0], layout="vec"),
    "layer 1: the tensor is on cuda": lambda gpu, cpu: kvpack.pack([cpu, gpu], [0], layout="vec"),
    "in place only in CPU memory": lambda gpu, _: kvpack.convert(fused(gpu), fused(gpu, "vec"), [0]),
    "so convert it into another tensor": lambda gpu, _: kvpack.convert(
        Cache.split(gpu[:, 0], gpu[:, 1], order="head-major"), fused(gpu), [0]
    ),
    "two types": lambda gpu, _: kvpack.convert(
        *(Cache.fused(gpu.view(torch.int16), order="head-major", dtype=it) for it in ("f16", "bf16")),
        source_slots=[0],
        slots=[1],
        cast="round",
    ),
    "ambiguous": lambda gpu, cpu: kvpack.convert(
        fused(cpu), fused(gpu), source_slots=range(-3, 2), destination_blocks=[1, 2], num_tokens=2
    ),
    "takes no null block": lambda gpu, cpu: kvpack.convert(
        fused(cpu), fused(gpu), [1], slots=[0], null_block=(3, 0)
    ),
    "overlaps": lambda gpu, _: kvpack.convert(fused(gpu[1:]), fused(gpu[:3]), [0]),
    "block 4 is out of range": lambda gpu, cpu: kvpack.convert(fused(gpu), fused(cpu), [0, 4]),
    "rounding cast": lambda gpu, cpu: kvpack.convert(fused(cpu.half()), fused(gpu), [0]),
    "unsupported dtype float64": lambda gpu, cpu: kvpack.convert(fused(gpu.double()), fused(cpu), [0]),
    "the keys are on cuda:0 but the values are on cpu": lambda gpu, cpu: kvpack.convert(
        Cache.split(gpu, cpu.clone(), order="head-major"), fused(cpu), [0]
    ),
    "on meta": lambda _, cpu: kvpack.convert(fused(cpu.to("meta")), fused(cpu), [0]),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(ways, cause):
    contents = torch.randn(2, *SHAPE)
    gpu, cpu = on_device(contents[0].clone()), contents[1].clone()
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        REFUSALS[cause](gpu, cpu)
    assert torch.equal(torch.stack([gpu.cpu(), cpu]), contents)
    assert not ways


def device_view(host):
    """Pinned memory as a tensor on the device, at the same address."""
    if not IS_REAL:
        return on_device(host)
    interface = {"shape": tuple(host.shape), "typestr": "<f4", "data": (host.data_ptr(), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def test_a_view_of_pinned_memory_is_not_converted_where_it_lies():
    host = pinned(torch.randn(SHAPE))
    before, view = host.clone(), device_view(host)
    for source, destination in [(host, view), (view, host)]:
        with pytest.raises(ValueError, match="in place only in CPU memory"):
            kvpack.convert(fused(source), fused(destination, "vec"), [0])
    assert torch.equal(host, before)


def test_a_window_of_a_long_prompt_costs_only_its_tokens():
    prompt, window = torch.randn(131_072, 1, 4), on_device(torch.zeros(2, 1, 64, 4))
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        source, blocks = Cache.fused(prompt, order="token-major"), [0] * 2047 + [1]
        kvpack.convert(source, fused(window), [0], blocks, null_block=0)
    assert [torch.Size(call.args).numel() for call in empty.call_args_list] == [2 * prompt[-64:].nbytes]
    assert torch.equal(window.cpu()[1, 0], prompt[-64:, 0])


def test_the_zeros_of_a_long_host_buffer_are_not_staged():
    cache, prompt = torch.randn(2, 1, 64, 4), torch.ones(131_072, 1, 4)
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        kvpack.convert(fused(on_device(cache)), Cache.fused(prompt, order="token-major"), [1], [0])
    assert [torch.Size(call.args).numel() for call in empty.call_args_list] == [2 * prompt[:512].nbytes]
    assert torch.equal(prompt[:64, 0], cache[1, 0])
    assert not prompt[64:].any()


@pytest.mark.parametrize("ids", [[], [0, 0], [1]], ids=str)
def test_a_step_without_a_fork_changes_nothing(ids):
    contents = torch.randn(SHAPE)
    cache = on_device(contents.clone())
    kvpack.convert(fused(cache, "vec"), fused(cache, "vec"), ids, ids, null_block=0)
    assert torch.equal(cache.cpu(), contents)


@pytest.mark.parametrize("first", [on_device, pageable])
def test_no_layer_is_written_if_a_later_one_has_no_memory(first):
    sources = [torch.ones(4, heads, 32, 64) for heads in (1, 2)]
    destinations = [first(torch.zeros_like(sources[0])), on_device(torch.zeros_like(sources[1]))]

    def limited(*shape, allocate=torch.empty, **options):
        if torch.Size(shape).numel() > 2 * sources[0].nbytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return allocate(*shape, **options)

    with mock.patch("torch.empty", limited), pytest.raises(MemoryError, match="out of memory"):
        kvpack.convert(fused(sources), fused(destinations), range(4))
    assert not any(layer.cpu().any() for layer in destinations)


def test_an_interrupted_call_waits_for_its_kernel(monkeypatch):
    pytest.importorskip("triton")
    source, host, launch = on_device(torch.ones(SHAPE)), pinned(torch.zeros(SHAPE)), direct._launch

    def interrupted(table, spec, programs):
        if not programs:
            return launch(table, spec, programs)
        if IS_REAL:
            torch.cuda._sleep(200_000_000)
            launch(table, spec, programs)
        else:
            stand_in.queue(lambda: launch(table, spec, programs))
        raise KeyboardInterrupt

    monkeypatch.setattr(direct, "_launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kvpack.convert(fused(source), fused(host), range(4))
    assert host.all()


def test_pinned_memory_does_not_grow_with_the_layers():
    sources, destinations = [on_device(torch.randn(SHAPE)) for _ in range(9)], list(torch.zeros(9, *SHAPE))
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        kvpack.convert(fused(sources), fused(destinations, "vec"), [2, 0])
    assert [torch.Size(call.args).numel() for call in empty.call_args_list] == [2 * sources[0][:2].nbytes]


@pytest.mark.skipif(not IS_REAL, reason="the stand-in has one stream, and no kernels to wait for")
@pytest.mark.parametrize("host", [pinned, pageable])
def test_it_follows_the_current_stream(host):
    source, destination = on_device(torch.zeros(SHAPE)), host(torch.zeros(SHAPE))
    for value in (1, 2):  # the first call compiles
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            source.fill_(value)
            kvpack.convert(fused(source), fused(destination, "vec"), range(4))
            assert (destination == value).all()


@pytest.mark.skipif(not IS_REAL, reason="only CUDA registers memory")
def test_registered_memory_is_direct_until_its_owner_goes(ways):
    from kvpack._device.registration import register

    source, host, owner = on_device(torch.randn(64, 8, 64, 64)), torch.zeros(2, 64, 8, 64, 64), mock.Mock()

    def way(layer):
        kvpack.convert(fused(source), fused(layer.zero_()), range(64))
        assert torch.equal(layer, source.cpu())
        return ways.popitem()[0]

    # With only its second half registered, the whole cannot be, and a view across the edge is not direct.
    second = torch.from_numpy(host[1].numpy())
    assert register(owner, [second], source.device) is None
    assert "could not register" in register(owner, [torch.zeros(1 << 20), host], source.device)
    assert [way(second), way(host[0]), way(host.flatten(0, 1)[32:96])] == ["direct", "staged", "staged"]
    # Registered ends are not enough, and neighbouring ranges are.
    first, between = (torch.from_numpy(part.numpy()) for part in host[0].split([40, 24]))
    assert register(owner, [first], source.device) is None
    assert way(host.flatten(0, 1)[32:96]) == "staged"
    assert register(owner, [between], source.device) is None
    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(way, host.flatten(0, 1)[32:96]).result() == "direct"
    del owner
    gc.collect()
    assert way(second) == "staged"


def test_the_kernel_compiles_to_wide_accesses():
    """The interpreter accepts code that the compiler does not."""
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_kernel.py")]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    assert output.split() == ["wide"] * 10


def test_importing_kvpack_needs_neither_torch_nor_triton():
    code = "import kvpack, sys; assert not {'torch', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
