"""What each side of a hand-off holds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .settings import Settings

CPU_BACKEND = "CPU_ATTN"
# Ends the description of a recurrent state that a CPU is not known to hold as a GPU does.
CPU_ORDER = " in a CPU's order"
# CUDA and ROCm run the same Triton kernels, and a CPU says what it holds. Others have kernels of their own.
KNOWN_GDN_ORDER = ("cpu", "cuda", "rocm")
FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def element_type(model_dtype: object, kv_cache_dtype: str = "auto") -> str:
    """One name for each type that a cache can hold, of the several that vLLM accepts."""
    name = str(model_dtype).removeprefix("torch.") if kv_cache_dtype == "auto" else kv_cache_dtype
    return FP8_DTYPES.get(name, name)


class Form(NamedTuple):
    dtype: str
    layout: str  # one of kvpack's or, where none matches, a name that only an identical peer shares


class Group(NamedTuple):
    """Layers that share a block table."""

    position: int  # among all the cache's groups, transferred or not
    layers: dict[str, Any]  # with the engine's spec of each
    block_size: int
    is_by_token: bool = True  # block i holds the prompt's tokens from i * block_size on
    window: int | None = None
    chunk: int | None = None  # of chunked local attention


@dataclass(frozen=True)
class Side:
    """A server, as its handshake describes it. An empty value is what that does not say."""

    address: str = ""
    engine_id: str = ""
    backend: str = ""  # its first layer's, which for a Mamba hybrid may be the same on a GPU and on a CPU
    tensor_ranks: int = 1
    context_ranks: int = 1
    compatibility_hash: str | None = None
    in_gpu_memory: bool | None = None
    block_size: int = 0
    # A server may count in multiples of the blocks that its kernel and NIXL use. Its groups may differ.
    blocks_per_id: frozenset[int] = frozenset()
    group_of: dict[str, int] = field(default_factory=dict)  # by layer, among the transferred groups
    state_bytes: tuple[int, ...] = ()  # of each part of one layer's recurrent state, on one rank
    is_cpu: bool = False  # also if unknown
    joins_any_ranks: bool = False  # whether its vLLM fills a rank from several of any blocks and heads
    # What kvpack adds. Its first release sends only the first two.
    runs_kvpack: bool = False
    dtypes: tuple[str, str] | None = None  # the model's, and `--kv-cache-dtype`
    layers: dict[str, Form] = field(default_factory=dict)  # only the packed ones
    backends: dict[str, str] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)  # in words that differ if the bytes or dtypes do
    device: str = ""  # as vLLM names its platform: "cpu", "cuda", "rocm", "xpu" and so on
    converts: bool = False  # whether it converts the blocks that it receives
    stated_ranks: int = 0  # `tensor_ranks` is the ticket's word, and this the server's own
    shared_buffers: tuple[Any, ...] = ()  # what each rank says of its host buffer, unchecked


@dataclass(frozen=True, kw_only=True)
class Server(Side):
    """This server, which knows more of itself."""

    dtypes: tuple[str, str]
    settings: Settings
    caches: dict[str, Any]  # by layer; attention's are [blocks, heads, block_size, key and value]
    groups: list[Group]  # the transferred ones
    plain_layers: dict[str, Form] = field(default_factory=dict)  # those known to hold plain rows
    host_buffers: dict[str, Any] = field(default_factory=dict)  # if there are any, NIXL reads into them
    even_layers: frozenset[str] = frozenset()  # whose rows are a key and a value of one size
    # Of each GDN layer whose page kvpack knows, as [blocks, heads, value channels, key channels].
    matrices: dict[str, Any] = field(default_factory=dict)
    # Of each Mamba 2 or GDN layer, the bytes of each part of a page that ranks divide among them.
    state_parts: dict[str, list[int]] = field(default_factory=dict)
    rank: int = 0  # among the tensor-parallel ones
    kv_heads: int = 1  # over all ranks
    is_latent: bool = False
    caches_prefixes: bool = True

    @property
    def forms(self) -> dict[str, Form]:
        """What attention reads."""
        return self.layers or self.plain_layers

    @property
    def pairs_blocks(self) -> bool:
        """Whether kvpack chooses the peer's blocks for a read. On a GPU or in a push, vLLM does."""
        return bool(self.layers) and not self.settings.pushes


class Refusal(RuntimeError):
    """A peer or a request whose blocks cannot be made right. `reason` is a label for the metrics."""

    def __init__(self, peer: Side, reason: str, cause: str, remedy: str) -> None:
        super().__init__(f"kvpack refuses KV blocks from {peer.address}: {cause}. To fix it, {remedy}.")
        self.peer, self.reason = peer, reason
