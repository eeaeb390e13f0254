from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Protocol, SupportsIndex, TypeAlias, final

__all__ = [
    "Backend",
    "Cache",
    "Dequantize",
    "Quantize",
    "Rescale",
    "_Batch",
    "__version__",
    "_plans_built",
    "_run_program",
    "_tile_shapes",
    "attend",
    "backends",
    "convert",
    "enable_backend",
    "heads_of_rank",
    "pack",
    "reshape_and_cache",
    "selected_backend",
    "unpack",
    "vllm_layout",
]

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

_Layers: TypeAlias = _Tensor | Sequence[_Tensor]
_Ids: TypeAlias = _Tensor | Sequence[SupportsIndex]
_Scale: TypeAlias = float | _Tensor | Sequence[_Scale]
_Order: TypeAlias = Literal["head-major", "token-major"]
_Cast: TypeAlias = Literal["round"] | Quantize | Dequantize | Rescale
_Threads: TypeAlias = int | Literal["openmp"]
# A name such as "bf16", or a dtype of torch or NumPy.
_DType: TypeAlias = object

__version__: str

def pack(
    cache: _Layers,
    blocks: _Ids,
    *,
    layout: str = "auto",
    num_tokens: int | None = None,
    null_block: int | None = None,
    key_dim: int | None = None,
    threads: _Threads = 1,
) -> None: ...
def unpack(
    cache: _Layers,
    blocks: _Ids,
    *,
    layout: str = "auto",
    num_tokens: int | None = None,
    null_block: int | None = None,
    key_dim: int | None = None,
    threads: _Threads = 1,
) -> None: ...

@final
class Cache:
    @staticmethod
    def fused(
        layers: _Layers,
        *,
        order: _Order,
        layout: str = "plain",
        key_dim: int | None = None,
        dtype: _DType | None = None,
    ) -> Cache: ...
    @staticmethod
    def split(
        keys: _Layers,
        values: _Layers,
        *,
        order: _Order,
        layout: str = "plain",
        dtype: _DType | None = None,
    ) -> Cache: ...
    @staticmethod
    def latent(layers: _Layers, *, dtype: _DType | None = None) -> Cache: ...
    def _layer(self, index: int) -> Cache: ...

@final
class _Batch:
    @property
    def sides(self) -> tuple[Any, Any]: ...
    @property
    def heads(self) -> int: ...
    @property
    def rotary(self) -> tuple[str, int] | None: ...
    @property
    def host_spans(self) -> list[tuple[int, int]]: ...
    def __len__(self) -> int: ...
    def layer(self, position: int) -> tuple[int, list[list[Any]], list[list[float]]]: ...
    def moves(self) -> bytearray: ...
    def table(self) -> dict[str, Any] | None: ...

@final
class Quantize:
    def __new__(cls, key_scale: _Scale | None = None, value_scale: _Scale | None = None) -> Quantize: ...
    # A float, or lists of them.
    @property
    def key_scale(self) -> Any: ...
    @property
    def value_scale(self) -> Any: ...

@final
class Dequantize:
    def __new__(cls, key_scale: _Scale | None = None, value_scale: _Scale | None = None) -> Dequantize: ...
    # A float, or lists of them.
    @property
    def key_scale(self) -> Any: ...
    @property
    def value_scale(self) -> Any: ...

@final
class Rescale:
    def __new__(cls, key_scale: _Scale | None = None, value_scale: _Scale | None = None) -> Rescale: ...
    # A float, or lists of them.
    @property
    def key_scale(self) -> Any: ...
    @property
    def value_scale(self) -> Any: ...

def attend(
    query: _Tensor,
    cache: Cache,
    block_tables: _Tensor | Sequence[_Ids],
    lengths: _Ids,
    *,
    out: _Tensor,
    query_starts: _Ids | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: _Tensor | Sequence[float] | None = None,
    cast: Dequantize | Literal["round"] | None = None,
    backend: str | None = None,
    threads: _Threads = 1,
) -> None: ...
def convert(
    source: Cache,
    destination: Cache,
    blocks: _Ids | None = None,
    destination_blocks: _Ids | None = None,
    *,
    slots: _Ids | None = None,
    source_slots: _Ids | None = None,
    num_tokens: int | None = None,
    null_block: int | tuple[int | None, int | None] | None = None,
    heads: range | None = None,
    destination_head: int | None = None,
    cast: _Cast | None = None,
    rotary: Literal["to-interleaved", "to-halves"] | None = None,
    rotary_dim: int | None = None,
    backend: str | None = None,
    threads: _Threads = 1,
) -> None: ...

@final
class Backend:
    @property
    def name(self) -> str: ...
    @property
    def available(self) -> bool: ...
    @property
    def reason(self) -> str | None: ...

def reshape_and_cache(
    key: _Tensor,
    value: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    slot_mapping: _Ids,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None: ...
def _plans_built() -> int: ...
def _tile_shapes(layout: str, dtype: _DType, block_size: int, dim: int, /) -> list[list[int]]: ...
def _run_program(arguments: Sequence[str], vllm: tuple[str | None, bool, str] | None, /) -> NoReturn: ...
def backends() -> list[Backend]: ...
def selected_backend() -> Backend: ...
def enable_backend(name: str) -> Backend: ...
def heads_of_rank(heads: int, ranks: int, rank: int) -> range: ...
def vllm_layout(
    model_dtype: _DType,
    cache_dtype: _DType | None = None,
    *,
    block_size: int,
    key_dim: int,
    value_dim: int | None = None,
) -> str: ...
