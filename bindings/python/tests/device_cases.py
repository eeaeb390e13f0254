"""Generated calls of `convert`, which can be placed on any device."""

import itertools
import random
from dataclasses import dataclass

import torch

import kvpack
from kvpack import Cache

WIDE = [torch.bfloat16, torch.float16, torch.float32]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
NARROW = [*FP8, torch.int8]
CASTS = [*itertools.permutations(WIDE + NARROW, 2), (FP8[1], FP8[1]), (torch.int8, torch.int8)]
LAYOUTS = {1: ["vec", "amx", "amx-fp8"], 2: ["vec", "amx", "bfmmla"], 4: ["vec"]}
SCALES = [1.0, 0.5, 3.0, 0.0213, 417.3, 1e-30, 1e30, 2e-38]


@dataclass
class Described:
    """A cache as views of one pool of bytes, which has gaps that must stay as they are."""

    dtype: torch.dtype
    layout: str
    form: str
    order: str
    shape: tuple[int, int, int]
    dims: tuple[int, int]
    layers: int
    offset: int = 0
    gap: int = 0

    def pool(self, seed):
        blocks, heads, block_size = self.shape
        elements = self.layers * blocks * (heads * block_size * sum(self.dims) + self.gap) + self.offset
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(256, (elements * self.dtype.itemsize,), dtype=torch.uint8, generator=generator)

    def cache(self, pool):
        blocks, heads, block_size = self.shape
        pages = pool.view(self.dtype)[self.offset :].view(self.layers, blocks, -1)
        inner = (heads, block_size) if self.order == "head-major" else (block_size, heads)
        rows, dtype = heads * block_size, "int8" if self.dtype == torch.int8 else None
        if self.form != "split":
            layers = list(pages[..., : rows * sum(self.dims)].unflatten(-1, (*inner, -1)))
            if self.form == "latent":
                return Cache.latent(layers, dtype=dtype)
            return Cache.fused(
                layers, order=self.order, layout=self.layout, key_dim=self.dims[0], dtype=dtype
            )
        keys, values, _ = pages.split([rows * self.dims[0], rows * self.dims[1], self.gap], dim=-1)
        x = 16 // self.dtype.itemsize
        key_axes = (heads, -1, block_size, x) if self.layout in ("rocm", "aiter") else (*inner, -1)
        value_axes = {"rocm": (heads, -1, block_size), "aiter": (heads, block_size // x, -1, x)}
        keys, values = (
            keys.unflatten(-1, key_axes),
            values.unflatten(-1, value_axes.get(self.layout, key_axes)),
        )
        return Cache.split(list(keys), list(values), order=self.order, layout=self.layout, dtype=dtype)


@dataclass
class Case:
    source: Described
    destination: Described
    options: dict
    contents: torch.Tensor | None = None

    def run(self, places, **options):
        """The destination's pool afterwards. `places` put the two pools where they are to be, or the one."""
        source = places[0](self.source.pool(1) if self.contents is None else self.contents.clone())
        destination = source if self.source is self.destination else places[1](self.destination.pool(2))
        kvpack.convert(
            self.source.cache(source), self.destination.cache(destination), **self.options | options
        )
        return destination.cpu()

    def expected(self):
        return self.run([torch.clone] * 2, backend="scalar")


def _cast(source, destination, scale):
    if source in WIDE and destination in WIDE:
        return "round"
    kind = kvpack.Quantize if source in WIDE else kvpack.Dequantize if destination in WIDE else kvpack.Rescale
    return kind(scale(), scale())


def _described(draw, dtype, shape, dims, layers):
    can_pack = dims[1] and all(size % 16 == 0 for size in (shape[2], *dims))
    layout = (
        draw.choice(["plain", *LAYOUTS[dtype.itemsize], "rocm", "aiter", "plain"]) if can_pack else "plain"
    )
    order = draw.choice(["head-major", "token-major"]) if layout == "plain" else "head-major"
    form = draw.choice(["fused", "split"]) if dims[1] else "latent"
    return Described(
        dtype, layout, form, order, shape, dims, layers, *draw.choice([(0, 0), (0, 0), (16, 64), (1, 3)])
    )


def _lists(draw, source, destination):
    """Block lists with repeated sources, null blocks, a tail, spare blocks and padding."""
    (blocks, _, size), (other_blocks, _, other_size) = source, destination
    ids = draw.choices(range(blocks), k=draw.randint(1, max(1, other_blocks * other_size // size)))
    room = min(len(ids) * size, other_blocks * other_size)
    tokens = draw.choice([room, draw.randint(0, room), max(0, room - 3)])
    count = min(other_blocks, -(-tokens // other_size) + draw.randint(0, 1))
    padding = [-1] * draw.randint(0, 1)
    lists = {"blocks": ids + padding, "destination_blocks": draw.sample(range(other_blocks), count) + padding}
    return lists | {
        "num_tokens": tokens,
        "null_block": draw.choice([None, None, (0, None), (None, 0), (1, 0)]),
    }


def _runs(draw, shape, most):
    """Runs of slots, which may repeat, among skipped tokens."""
    slots, end = [], shape[0] * shape[2]
    while len(slots) < most and draw.random() < 0.9:
        start = draw.randrange(end)
        slots += [-1] * draw.randint(0, 1) + list(range(start, min(end, start + draw.choice([1, 5, 70]))))
    return slots[:most]


def _slots(draw, source, destination):
    return {"slots": _runs(draw, destination, source[0] * source[2])}


def _between(draw, source, destination):
    """Source slots into blocks or into slots, or blocks into slots."""
    reads, writes = (_runs(draw, shape, destination[0] * destination[2]) for shape in (source, destination))
    filled, count = -(-len(reads) // destination[2]), min(len(reads), len(writes))
    return draw.choice(
        [
            {"source_slots": reads, "destination_blocks": draw.sample(range(destination[0]), filled)},
            {"source_slots": reads[:count], "slots": writes[:count]},
            {"blocks": draw.choices(range(source[0]), k=-(-len(writes) // source[2])), "slots": writes},
        ]
    )


def generated(seed):
    draw = random.Random(seed)
    dtypes = (
        draw.choice(CASTS) if draw.random() < 0.4 else [draw.choice([*WIDE, torch.bfloat16, torch.uint8])] * 2
    )
    dims = draw.choice([(128, 128), (64, 64), (32, 32), (48, 16), (80, 80), (6, 3), (72, 0)])
    heads, layers = (draw.randint(1, 3) if dims[1] else 1), draw.randint(1, 3)
    moved = draw.choice([heads, draw.randint(1, heads)])
    other_heads = moved + (draw.randint(0, 1) if dims[1] else 0)
    paging = [(3, 64), (2, 32), (5, 16), (2, 48), (4, 5), (1, 70), (1, 272)]
    shapes = [
        (blocks, count, size) for count in (heads, other_heads) for blocks, size in [draw.choice(paging)]
    ]

    def scale():
        shape = draw.choice([(), (1, heads), (layers, heads), (layers, 1)])
        return torch.tensor(draw.choices(SCALES, k=torch.Size(shape).numel())).view(shape)

    first = draw.randint(0, heads - moved)
    options = draw.choice([_lists, _lists, _slots, _between])(draw, *shapes)
    options |= {
        "heads": range(first, first + moved),
        "destination_head": draw.randint(0, other_heads - moved),
    }
    options["cast"] = None if dtypes not in CASTS else _cast(*dtypes, scale)
    if draw.random() < 0.25:
        options["rotary"] = draw.choice(["to-interleaved", "to-halves"])
        options["rotary_dim"] = draw.choice([dims[0], 2 * draw.randint(1, dims[0] // 2)][: 1 + bool(dims[1])])
    caches = [
        _described(draw, dtype, shape, dims, layers) for dtype, shape in zip(dtypes, shapes, strict=True)
    ]
    return Case(*caches, options)


def within(seed):
    """Tokens that move to other blocks or slots of their own cache."""
    draw, cache = random.Random(seed), generated(seed).destination
    if seed % 2 == 0:
        return Case(cache, cache, _between(draw, cache.shape, cache.shape))
    ids = draw.sample(range(cache.shape[0]), min(cache.shape[0], draw.randint(2, 3)))
    moves = (
        {"blocks": ids[1:], "destination_blocks": ids[:-1]} if ids[1:] else {"blocks": [0], "slots": [1, 0]}
    )
    return Case(cache, cache, moves)


def every_pattern(source, destination):
    """Keys and values each count through all 16-bit patterns. In f32 they lie at and around the ties."""
    counting = torch.arange(1 << 16, dtype=torch.int32)
    bottoms = torch.tensor([0, 0x8000, 0x1000, 1, 0xFFFF, 0x7FFF], dtype=torch.int32)[:, None]
    patterns = {1: counting[:8192].to(torch.uint8), 2: counting.to(torch.int16), 4: counting << 16 | bottoms}
    rows = patterns[source.itemsize].view(-1, 128).repeat(1, 2)
    shape, scales = (len(rows) // 64, 1, 64), iter([1.0, 0.0213])
    caches = [
        Described(dtype, "plain", "fused", "head-major", shape, (128, 128), 1)
        for dtype in (source, destination)
    ]
    options = {"blocks": range(shape[0]), "cast": _cast(source, destination, lambda: next(scales))}
    return Case(*caches, options, rows.view(torch.uint8).flatten())
