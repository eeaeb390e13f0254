"""The direct way: one Triton kernel reads the source and writes the destination where they lie."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._native import _Batch
from . import mapping, sides
from .sides import Axis, Element

# Waking a thread costs a shorter copy more than sleeping saves.
_SLEEP_FROM_BYTES = 32 << 20
# These fill the link to the host in either direction, even with a cast.
_PROGRAMS = 64
# So few write to the host 5% more slowly on an H200, and hardly delay the kernels that they run beside.
_PROGRAMS_BESIDE = 8
_WARPS = 8
_ELEMENTS_A_STEP = 4096


@dataclass(frozen=True)
class Half:
    """The tokens and channels of the keys or the values. Strides that vary with a prompt are left out."""

    walked_tokens: Axis
    walked_channels: Axis
    other_tokens: Axis
    other_channels: Axis
    # How many channels are reordered, and whether the walked side has them interleaved.
    rotating: int
    interleaved: bool
    step: int


@dataclass(frozen=True)
class Spec:
    """All that the kernel is compiled for."""

    walked: Element
    other: Element
    keys: Half
    values: Half
    half_count: int
    tokens: int
    walks_source: bool
    walks_packed: bool
    is_whole: bool
    alignment: int
    casts: bool


# Whether the kernel has compiled and started, for each device and kind of call.
_starts: dict[tuple[str, Spec], bool] = {}


@functools.cache
def can_run(device: str) -> bool:
    """Whether Triton works there. ROCm calls itself cuda, but has another driver."""
    if not device.startswith("cuda") or torch.version.hip:
        return False
    try:
        import triton

        return int(triton.runtime.driver.active.get_current_target().arch) >= 80
    except Exception:  # it is missing, or has no C compiler for its launcher
        return False


@functools.lru_cache
def _spec(
    described: tuple[Any, Any],
    rotary: tuple[str, int] | None,
    *,
    tokens: int,
    walks_source: bool,
    is_merged: bool,
    is_whole: bool,
    alignment: int,
    casts: bool,
) -> Spec:
    source, destination = map(sides.read, described)
    walked, other = (source, destination) if walks_source else (destination, source)
    places = (side.joined_places if is_merged else side.places for side in (walked, other))
    order, rotating = rotary or ("", 0)
    halves = []
    for near, far in zip(*places, strict=True):
        near_tokens = near.tokens if walked.is_packed else Axis(tokens, 1, 0, 0)
        far_tokens = replace(far.tokens, count=0, outer=0)
        step = min(_ELEMENTS_A_STEP, 1 << (tokens * near.channels.count - 1).bit_length())
        interleaved = (order == "to-interleaved") != walks_source
        halves.append(Half(near_tokens, near.channels, far_tokens, far.channels, rotating, interleaved, step))
        rotating = 0
    return Spec(
        walked.element,
        other.element,
        halves[0],
        halves[-1],
        len(halves),
        tokens,
        walks_source,
        walked.is_packed,
        is_whole,
        alignment,
        casts,
    )


def prepare(batch: _Batch) -> Callable[[], None] | None:
    """What moves the batch, if this way can. Nothing is written until that is called."""
    described, host_spans = batch.sides, batch.host_spans
    device, *others = {side[0] for side in described} - {None}
    if others or not can_run(device):
        return None
    _, (sources, destinations), _ = batch.layer(0)
    anchor = (sources or destinations)[0]
    module = torch.get_device_module(anchor.device)
    with module.device(anchor.device):
        if not mapping.covers(host_spans) or (table := batch.table()) is None:
            return None
        words, tasks = torch.frombuffer(table.pop("words"), dtype=torch.int64), table.pop("tasks")
        spec = _spec(described, batch.rotary, **table)
        uploaded = anchor.new_empty(len(words), dtype=torch.int64).copy_(words)
        if (starts := _starts.get((device, spec))) is None:
            starts = _starts[device, spec] = _try_to_start(uploaded, spec)

    def run() -> None:
        task_bytes = spec.tokens * spec.keys.walked_channels.count * spec.half_count * spec.walked.size
        with module.device(anchor.device):
            is_beside = module.current_stream().priority < 0 and not (spec.walks_source or spec.casts)
            programs = _PROGRAMS_BESIDE if is_beside else _PROGRAMS
            _launch(uploaded, spec, min(tasks, programs) if host_spans else tasks)
            done = module.Event(blocking=tasks * task_bytes >= _SLEEP_FROM_BYTES)
            done.record()
            done.synchronize()

    return run if starts else None


def _try_to_start(table: Any, spec: Spec) -> bool:
    try:
        _launch(table, spec, programs=0)
    except MemoryError:
        raise
    except Exception as error:  # as with another release of Triton, or no place for its cache
        warnings.warn(f"kvpack takes the staged way, since its kernel cannot run: {error}", stacklevel=4)
        return False
    return True


def _launch(table: Any, spec: Spec, programs: int) -> None:
    from .kernel import move

    move[(programs,)](table, spec, num_warps=_WARPS)
