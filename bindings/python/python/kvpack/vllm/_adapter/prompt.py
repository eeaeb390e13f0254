"""Digests of all that a request's KV depends on, beside the model."""

import functools
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from .._handoff.ledger import Contents
from .._handoff.report import logger


def contents(config: Any, request: Any, tokens: int, blocks: object) -> Contents:
    """Of the request's first `tokens` tokens, as held in those blocks. If in doubt, they equal no others."""
    try:
        return _contents(config, request, tokens, blocks)
    except Exception as error:
        _warn_once(type(error).__name__)
        return Contents(tokens, os.urandom(8), b"")


@functools.cache
def _warn_once(error: str) -> None:
    logger.warning("kvpack cannot take a digest of a prompt (%s), so its ticket will not be used", error)


def _contents(config: Any, request: Any, tokens: int, blocks: object) -> Contents:
    adapter, embeds = request.lora_request and request.lora_request.lora_name, request.prompt_embeds
    text = _digest(
        blocks, adapter, request.all_token_ids[:tokens], None if embeds is None else embeds[:tokens]
    )
    features = [each for each in request.mm_features if each.mm_position.offset < tokens]
    media = [(each.mm_position.offset, each.mm_position.length, _identity(config, each)) for each in features]
    return Contents(tokens, text, _digest(media) if media else b"")


def has_its_media(request: Any) -> bool:
    """A router may send a decoder none, or only their shapes. Dynamo fills an embedding with one number."""
    for feature in request.mm_features:
        embeds = [tensor for name, tensor in _tensors(feature) if name.endswith("_embeds")]
        if getattr(feature, "is_metadata_only", False) or any(
            it.min() == it.max() for it in embeds if it.numel()
        ):
            return False
    return bool(request.mm_features)


def _identity(config: Any, feature: Any) -> object:
    if (
        config.cache_config.enable_prefix_caching
        or config.model_config.multimodal_config.mm_processor_cache_gb
    ):
        return feature.identifier
    # With no cache that needs a hash, vLLM only numbers them.
    return _digest(*(tensor for _, tensor in _tensors(feature))) if feature.data else os.urandom(8)


def _tensors(feature: Any) -> Iterator[tuple[str, Any]]:
    for name, field in sorted((feature.data or {}).items()):
        yield from ((name, it) for it in torch.utils._pytree.tree_leaves(field.data) if torch.is_tensor(it))


def _digest(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        is_tensor = torch.is_tensor(part)
        digest.update(msgspec.msgpack.encode(tuple(part.shape) if is_tensor else part))
        digest.update(part.contiguous().flatten().view(torch.uint8).numpy() if is_tensor else b"")
    return digest.digest()
