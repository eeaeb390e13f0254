"""Decode attention, against its definition in f64."""

import numpy as np
import pytest
import torch

import kvpack

BACKENDS = [backend.name for backend in kvpack.backends() if kvpack.enable_backend(backend.name).available]
TABLES = [[5, 2, 7], [0, 4, -1]]
LENGTHS = [130, 70]


def plain_cache(dtype=torch.bfloat16, key_dim=64, value_dim=64):
    torch.manual_seed(0)
    return torch.randn(8, 2, 64, key_dim + value_dim).to(dtype)


def packed(plain, layout="amx", **options):
    cache = plain.clone()
    kvpack.pack(cache, range(len(cache)), layout=layout, **options)
    return kvpack.Cache.fused(cache, order="head-major", layout=layout, **options)


def definition(query, plain, starts=(0, 1, 2), scale=None, window=999, soft_cap=None, sinks=None):
    rows, key_dim = [], query.shape[2]
    for table, length, start, end in zip(TABLES, LENGTHS, starts, starts[1:], strict=False):
        tokens = plain.double()[table].transpose(0, 1).flatten(1, 2).repeat_interleave(query.shape[1] // 2, 0)
        for token in range(start, end):
            seen = tokens[:, : length - end + token + 1][:, -window:]
            scores = (seen[..., :key_dim] * query[token, :, None].double()).sum(-1) * (scale or key_dim**-0.5)
            scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
            sink = torch.full((len(scores),), -torch.inf) if sinks is None else torch.as_tensor(sinks)
            weights = torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1]
            rows.append((weights[..., None] * seen[..., key_dim:]).sum(1))
    return torch.stack(rows)


def assert_near(out, right):
    assert (torch.as_tensor(out).double() - right).abs().max() < 3e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["amx", "vec", "bfmmla", "plain"])
def test_every_option_at_once(backend, layout):
    plain, query = plain_cache(key_dim=96), torch.randn(7, 6, 96).bfloat16()
    fused = kvpack.Cache.fused(plain, order="head-major", key_dim=96)
    cache, out = (
        fused if layout == "plain" else packed(plain, layout, key_dim=96),
        torch.full((7, 6, 64), 9.0),
    )
    options = {"scale": 0.2, "window": 67, "soft_cap": 5.0, "sinks": torch.arange(6).bfloat16()}
    kvpack.attend(query, cache, TABLES, LENGTHS, out=out, query_starts=[0, 2, 6], backend=backend, **options)
    assert_near(out[:6], definition(query, plain, [0, 2, 6], **options))
    assert (out[6] == 9).all(), "a token of no request is left alone"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.int8], ids=str)
def test_scales_of_each_head(dtype):
    plain, query, out = plain_cache(dtype), torch.randn(2, 4, 64).half(), torch.empty(2, 4, 64)
    cache = plain.clone()
    kvpack.pack(cache, range(8), layout="amx")
    cache = kvpack.Cache.fused(cache, order="head-major", layout="amx", dtype=dtype)
    kvpack.attend(query, cache, TABLES, LENGTHS, out=out, cast=kvpack.Dequantize([0.5, 1.5], 0.25))
    scales = torch.tensor([[0.5, 0.25], [1.5, 0.25]]).repeat_interleave(64, 1)[:, None]
    assert_near(out, definition(query, plain.double() * scales))


@pytest.mark.parametrize(
    "tables",
    [
        [[5, 2, 7], (0, 4)],
        [torch.tensor(row) for row in TABLES],
        torch.tensor(TABLES, dtype=torch.int32),
        np.array(TABLES),
        np.array(TABLES, dtype=np.int16),
        np.asfortranarray(TABLES),
        torch.tensor([[*row, 99] for row in TABLES], dtype=torch.int32)[:, :3],
    ],
)
def test_tables_as_engines_hold_them(tables):
    plain, query, out = plain_cache(), torch.randn(2, 4, 64), torch.empty(2, 4, 64)
    kvpack.attend(query, packed(plain), tables, torch.tensor(LENGTHS, dtype=torch.int32), out=out)
    assert_near(out, definition(query, plain))


def test_views_of_a_fused_projection_and_numpy():
    plain, projection = plain_cache(torch.float16), torch.randn(2, 8 * 64).half()
    query, out = projection[:, :256].view(2, 4, 64), np.zeros((4, 2, 64), np.float32).transpose(1, 0, 2)
    keys, values = (half.transpose(1, 2).contiguous().numpy() for half in plain.chunk(2, dim=3))
    kvpack.attend(query, kvpack.Cache.split(keys, values, order="token-major"), TABLES, LENGTHS, out=out)
    assert_near(out, definition(query, plain))


def test_threads_change_no_bit():
    cache, query = packed(plain_cache()), torch.randn(1, 8, 64)
    outs = {threads: torch.empty(1, 8, 64) for threads in (1, 2, "openmp")}
    for threads, out in outs.items():
        kvpack.attend(query, cache, [[*range(8)] * 20], [9999], out=out, threads=threads)
    assert torch.equal(outs[1], outs[2])
    assert torch.equal(outs[1], outs["openmp"])


def test_an_empty_batch_writes_nothing_and_a_write_bumps_the_version():
    cache, out = packed(plain_cache()), torch.zeros(2, 4, 64)
    kvpack.attend(out[:0].clone(), cache, torch.zeros(0, 3, dtype=torch.int32), [], out=out[:0])
    assert not out.any()
    version = out._version
    kvpack.attend(torch.ones(2, 4, 64), cache, TABLES, LENGTHS, out=out)
    assert out._version > version


def fused(layers, **options):
    return kvpack.Cache.fused(layers, order="head-major", **options)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"block_tables": [[5, 2, 8], [0, 4]]}, IndexError, "entry 2 of request 0's table is block 8"),
        ({"block_tables": [[5, 2, 7], [0]]}, IndexError, "entry 1 of request 1's table is block -1"),
        ({"block_tables": TABLES[:1]}, ValueError, "block_tables: there are 1 rows, but 2 lengths"),
        ({"block_tables": torch.zeros(6, dtype=torch.int32)}, ValueError, r"expected \[requests, width\]"),
        ({"block_tables": torch.zeros(2, 3)}, TypeError, "block_tables: expected an int32 or int64"),
        ({"lengths": [193, 70]}, ValueError, "its table has 3 blocks of 64"),
        ({"lengths": [0, 70]}, ValueError, "must include its 1 query token"),
        ({"query_starts": [0, 1, 3]}, ValueError, "query_starts ends at 3, but query has 2 tokens"),
        ({"query_starts": [0, 2]}, ValueError, "2 query starts for 2 requests"),
        ({"block_tables": TABLES[:1], "lengths": [5]}, ValueError, "give query_starts"),
        ({"query": torch.ones(2, 256)}, ValueError, "query: expected .* not 2 axes"),
        ({"query": torch.ones(2, 4, 32)}, ValueError, "query: its rows have 32 channels"),
        ({"query": torch.ones(2, 2, 64)}, ValueError, r"\[2, 2\] in query but \[2, 4\] in out"),
        ({"query": torch.ones(2, 4, 128)[..., ::2]}, ValueError, "rows must be dense"),
        ({"query": torch.ones(2, 4, 64, dtype=torch.int32)}, TypeError, "query: expected float16"),
        ({"cache": fused([plain_cache()] * 2)}, ValueError, "cache has 2 layers"),
        ({"cache": fused(torch.ones(8, 3, 64, 128))}, ValueError, "multiple of the cache's 3 heads"),
        ({"cache": fused(plain_cache(torch.uint8))}, ValueError, "state the dtype"),
        ({"cache": fused(plain_cache(torch.float8_e5m2))}, ValueError, "with a Dequantize as the cast"),
        ({"cache": kvpack.Cache.latent(torch.ones(8, 64, 64))}, ValueError, "latent"),
        ({"cast": kvpack.Dequantize(2)}, ValueError, "only a cache of 8 bits takes a cast"),
        ({"window": 0}, ValueError, "leave it out for none"),
        ({"window": -1}, ValueError, "window is -1"),
        ({"soft_cap": 0}, ValueError, "leave it out for none"),
        ({"sinks": [1.0]}, ValueError, "each of the 4 query heads has one"),
        ({"sinks": torch.ones(4, 1)}, TypeError, "sinks: expected a flat list"),
    ],
)
def test_refusals_write_nothing(change, error, cause):
    out = torch.zeros(2, 4, 64)
    call = {
        "query": torch.ones(2, 4, 64),
        "cache": packed(plain_cache()),
        "block_tables": TABLES,
        "lengths": LENGTHS,
    }
    with pytest.raises(error, match=cause):
        kvpack.attend(**call | change, out=out)
    assert not out.any()


def test_out_must_be_writable_memory_of_its_own():
    plain, query = plain_cache(torch.float32), torch.ones(2, 4, 64)
    read_only = np.zeros((2, 4, 64), np.float32)
    read_only.flags.writeable = False
    for out, cause in [
        (query, "overlaps the query"),
        (plain.view(-1)[:512].view(2, 4, 64), "overlaps the cache"),
        (torch.zeros(1, 4, 64).expand(2, 4, 64), "overlapping strides"),
        (read_only, "read-only"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kvpack.attend(query, fused(plain), TABLES, LENGTHS, out=out)
