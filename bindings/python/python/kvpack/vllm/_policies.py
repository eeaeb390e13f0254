"""Which tokens each of vLLM's cache groups keeps.

Up to 0.34 a group's spec says so, and from 0.35 its manager. `_internals` cannot list names that only some
releases have, so these are read here.
"""

from dataclasses import dataclass
from typing import Any

_BY_TOKEN = {"FullAttention", "SlidingWindow", "ChunkedLocalAttention"}


@dataclass(frozen=True)
class Policy:
    names: list[str]  # of its layers
    block_size: int
    is_by_token: bool  # block i holds the prompt's tokens from i * block_size on
    window: int | None
    chunk: int | None


def policies(kv_cache_config: Any) -> list[Policy]:
    return [_policy(each) for each in kv_cache_config.kv_cache_groups]


def _policy(group: Any) -> Policy:
    if spec := getattr(group, "kv_cache_spec", None):
        parameters = next(iter(getattr(spec, "kv_cache_specs", {}).values()), spec)
        kind, block_size = type(parameters), spec.block_size
    else:
        kind, parameters, block_size = group.manager_cls, group.manager_config.params, group.block_size
    kinds = {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in kind.mro()}
    # With the hybrid manager off, a layer's spec is full attention's, though it still names a window.
    window = parameters.sliding_window if "SlidingWindow" in kinds else None
    chunk = parameters.attention_chunk_size if "ChunkedLocalAttention" in kinds else None
    return Policy(group.layer_names, block_size, bool(kinds & _BY_TOKEN), window, chunk)
