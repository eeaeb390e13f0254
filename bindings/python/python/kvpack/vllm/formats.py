"""What each side of a hand-off holds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .compat import Group
from .settings import PACKED, Settings

# vLLM's id for a block that no request has, which stands for those that a window has left behind.
NULL = 0
# In place of a layout: the backend cannot be asked to write a block, or it writes none that kvpack knows.
UNMEASURED, UNKNOWN = "unmeasured", "unknown"
# The orders of recurrent state that kvpack knows: a CUDA GPU's, and that with each matrix transposed.
STATE_ORDERS = ("plain", "transposed")


class LayerFormat(NamedTuple):
    """Of an attention layer on one rank. An MLA layer has one head, whose rows are plain."""

    backend: str
    dtype: str
    layout: str
    heads: int
    dims: tuple[int, int]  # of a key, and of a value
    scales: tuple[tuple[float, ...], ...] = ()  # in fp8, of each head's keys and of each head's values

    def as_stated(self, settings: Settings) -> "LayerFormat":
        is_stated = self.layout == UNMEASURED and self.backend in settings.plain_backends
        return self._replace(layout="plain") if is_stated else self


class StateFormat(NamedTuple):
    """Of a recurrent layer."""

    shapes: str  # in words that differ if their sizes or dtypes do
    order: str  # one of STATE_ORDERS, or else the name of the device whose own it is
    part_bytes: tuple[int, ...]  # of each part of a page that ranks divide among them, if those are known


@dataclass(frozen=True, kw_only=True)
class Announcement:
    """What one rank tells its peers. A change to this or to the tickets' messages needs a new VERSION."""

    VERSION = 1

    release: str  # of vLLM
    is_cpu: bool
    pushes: bool
    tensor_ranks: int
    context_ranks: int
    layers: dict[str, LayerFormat]
    states: dict[str, StateFormat]
    group_of: dict[str, int]  # by layer, among the transferred groups
    checkpoint: str  # kvpack_checkpoint. The weights can change, so their digest comes with each ticket.
    model_config: dict[str, Any]
    overridden: list[str]  # its keys that --hf-overrides has set
    rotary_tables: dict[str, list[float]]
    block_size: int = 0  # of the blocks that its kernel and NIXL use
    blocks_per_id: frozenset[int] = frozenset([1])  # its scheduler may count in multiples of those
    shared_buffer: tuple[int, str] | None = None

    @property
    def packed_layouts(self) -> list[str]:
        return sorted({each.layout for each in self.layers.values()}.intersection(PACKED))


@dataclass(frozen=True, kw_only=True)
class Peer(Announcement):
    """Its first rank's announcement, beside those of all its tensor-parallel ranks."""

    address: str
    engine_id: str
    in_gpu_memory: bool
    ranks: list[Announcement]


@dataclass(frozen=True, kw_only=True)
class LocalCache(Announcement):
    """This rank, which knows more of itself."""

    settings: Settings
    caches: dict[str, Any]  # by layer; attention's are [blocks, heads, block_size, key and value]
    groups: list[Group]
    rank: int = 0  # among the tensor-parallel ones
    caches_prefixes: bool = True
    host_buffers: dict[str, Any] = field(default_factory=dict)  # if there are any, NIXL reads into them
    # Of each GDN layer whose page kvpack knows, as [blocks, heads, value channels, key channels].
    matrices: dict[str, Any] = field(default_factory=dict)

    @property
    def pairs_blocks(self) -> bool:
        """Whether kvpack chooses the peer's blocks for a read. On a GPU or in a push, vLLM does."""
        return self.is_cpu and not self.pushes

    def why_unsupported(self) -> str | None:
        """Why kvpack cannot convert into this cache, if it cannot."""
        for group in self.groups:
            if others := set(group.layers).difference(self.layers if group.is_by_token else self.states):
                return f"the cache of {min(others)} is of a kind that kvpack does not know"
        for name, each in self.layers.items():
            if each.layout not in ("plain", *PACKED):
                return f"the layout in which {each.backend} holds {name} is {each.layout}"
        return None if self.blocks_per_id == {1} else "the scheduler's block size is not the kernel's"


class Refusal(Exception):
    """Of a peer or a request whose blocks cannot be made right. `reason` is a label for the metrics."""

    def __init__(self, reason: str, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. To fix it, {remedy}.")
        self.reason = reason
