"""The direct way's kernel. It goes through one side in the order of its memory, and looks the other up.

The *walked* side is the host's, or else the destination. A *row* is some neighbouring tokens of it, and a
*task* is one row of one head of one layer. All that varies between calls is in a table of int64:

- the numbers of tasks, of rows and of heads, and where the rows start;
- for the keys and the values of each layer: the walked side's address and its strides of blocks, heads and
  tokens, in bytes; the same for the other side; and the bits of each head's f32 factor;
- for each row: its block, or -1 for a source of zeros; its first token; and an entry for each token, which is
  the other side's `block << 32 | token`, or -1 to leave it alone, or -2 for zeros.
"""

import triton
import triton.language as tl

from .casts import cast


@triton.jit
def move(table: tl.tensor, SPEC: tl.constexpr) -> None:
    KEYS: tl.constexpr = SPEC.keys
    VALUES: tl.constexpr = SPEC.values
    rows, heads = tl.load(table + 1).to(tl.int32), tl.load(table + 2).to(tl.int32)
    task, tasks = tl.program_id(0), tl.load(table).to(tl.int32)
    while task < tasks:
        head, rest = task % heads, task // heads
        row = table + tl.load(table + 3) + (rest % rows).to(tl.int64) * (2 + SPEC.tokens)
        record = table + 4 + (rest // rows).to(tl.int64) * SPEC.half_count * (8 + heads)
        _move_half(record, row, head, SPEC, KEYS)
        if SPEC.half_count == 2:
            _move_half(record + 8 + heads, row, head, SPEC, VALUES)
        task += tl.num_programs(0)


@triton.jit
def _move_half(
    record: tl.tensor, row: tl.tensor, head: tl.tensor, SPEC: tl.constexpr, HALF: tl.constexpr
) -> None:
    NEAR: tl.constexpr = SPEC.walked
    NEAR_TOKENS: tl.constexpr = HALF.walked_tokens
    NEAR_CHANNELS: tl.constexpr = HALF.walked_channels
    FAR: tl.constexpr = SPEC.other
    FAR_TOKENS: tl.constexpr = HALF.other_tokens
    FAR_CHANNELS: tl.constexpr = HALF.other_channels
    COUNT: tl.constexpr = SPEC.tokens * NEAR_CHANNELS.count
    ALIGNMENT: tl.constexpr = SPEC.alignment
    block, factor = tl.load(row), tl.load(record + 8 + head).to(tl.int32).to(tl.float32, bitcast=True)
    near_token_stride = tl.load(record + 3)
    near_start = tl.load(record) + block * tl.load(record + 1) + head * tl.load(record + 2)
    near_start += tl.load(row + 1) * near_token_stride
    near_start = _pointer(near_start, NEAR.size, ALIGNMENT)
    # Rounding changes nothing, and shows the compiler that it may use wide accesses.
    near_token_stride = near_token_stride // ALIGNMENT * (ALIGNMENT // NEAR.size)
    far_start = _pointer(tl.load(record + 4) + head * tl.load(record + 6), FAR.size, FAR.size)
    far_block_stride, far_token_stride = tl.load(record + 5) // FAR.size, tl.load(record + 7) // FAR.size

    for first in range(0, COUNT, HALF.step):
        at = first + tl.arange(0, HALF.step)
        inside = at < COUNT
        if SPEC.walks_packed:
            token, channel = _index(at, NEAR_TOKENS), _index(at, NEAR_CHANNELS)
            near = near_start + at
        else:
            token, channel = at // NEAR_CHANNELS.count, at % NEAR_CHANNELS.count
            near = near_start + token * near_token_stride + channel

        entry = tl.load(row + 2 + token, mask=inside, other=-1)
        far_token, far_channel = entry.to(tl.int32), _reordered(channel, HALF.rotating, HALF.interleaved)
        far = far_start + (entry >> 32) * far_block_stride + far_token // FAR_TOKENS.run * far_token_stride
        far += far_token % FAR_TOKENS.run * FAR_TOKENS.inner + _offset(far_channel, FAR_CHANNELS)

        # A mask that differs between neighbours would make the walked side's accesses narrow.
        if SPEC.walks_source:
            needed = inside if SPEC.walks_packed else entry >= 0
            bits = tl.load(near, mask=needed & (block >= 0), other=0)
            if SPEC.casts:
                bits = cast(bits, factor, NEAR, FAR)
            tl.store(far, bits, mask=entry >= 0)
        else:
            bits = tl.load(far, mask=entry >= 0, other=0)
            if SPEC.casts:
                bits = cast(bits, factor, FAR, NEAR)
            tl.store(near, bits, mask=inside if SPEC.is_whole else entry != -1)


@triton.jit
def _pointer(address: tl.tensor, SIZE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = tl.uint8 if SIZE == 1 else tl.uint16 if SIZE == 2 else tl.uint32
    return tl.multiple_of(address.to(tl.pointer_type(BITS)), ALIGNMENT)


@triton.jit
def _offset(index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return index // AXIS.run * AXIS.outer + index % AXIS.run * AXIS.inner


@triton.jit
def _index(offset: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The inverse of `_offset`, in a tile without gaps."""
    return offset // AXIS.outer % (AXIS.count // AXIS.run) * AXIS.run + offset // AXIS.inner % AXIS.run


@triton.jit
def _reordered(channel: tl.tensor, ROTATING: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The same channel in the other rotary order."""
    if ROTATING > 0:
        PAIRS: tl.constexpr = ROTATING // 2
        other = channel % 2 * PAIRS + channel // 2 if INTERLEAVED else channel % PAIRS * 2 + channel // PAIRS
        channel = tl.where(channel < ROTATING, other, channel)
    return channel
