"""A batch's source or destination, as the core describes it."""

import functools
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fp8:
    mantissa_bits: int
    least_exponent: int  # of a normal value
    largest_code: int
    has_infinity: bool
    nan_code: int


@dataclass(frozen=True)
class Element:
    name: str
    size: int
    fp8: Fp8 | None


@dataclass(frozen=True)
class Axis:
    """An index adds `index // run * outer + index % run * inner` elements to an address."""

    count: int
    run: int
    outer: int
    inner: int


@dataclass(frozen=True)
class Place:
    """Where the keys or the values lie in their tensor, in elements."""

    offset: int
    block: int
    head: int
    tokens: Axis
    channels: Axis


@dataclass(frozen=True)
class Side:
    device: str | None
    element: Element
    blocks: int
    heads: int
    first_head: int
    is_packed: bool
    places: tuple[Place, ...]  # a latent cache has one
    whole_rows: Place | None  # where a plain cache is fused, its keys and values as one

    @property
    def joined_places(self) -> tuple[Place, ...]:
        return (self.whole_rows,) if self.whole_rows else self.places

    @property
    def block_size(self) -> int:
        return self.places[0].tokens.count


def _place(offset: int, block: int, head: int, tokens: tuple[int, ...], channels: tuple[int, ...]) -> Place:
    return Place(offset, block, head, Axis(*tokens), Axis(*channels))


@functools.lru_cache
def read(side: tuple[Any, ...]) -> Side:
    device, (name, size, fp8), blocks, heads, first_head, is_packed, halves, rows = side
    element, places = Element(name, size, fp8 and Fp8(*fp8)), tuple(_place(*half) for half in halves)
    return Side(device, element, blocks, heads, first_head, is_packed, places, rows and _place(*rows))
