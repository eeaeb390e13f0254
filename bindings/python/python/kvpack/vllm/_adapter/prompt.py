"""Digests of all that a request's KV depends on, beside the model."""

import functools
import hashlib
import os
from typing import Any

import msgspec
import torch

from .._handoff.ledger import Contents
from .._handoff.report import logger


def contents(config: Any, request: Any, tokens: int, ticket: dict[str, Any]) -> Contents:
    """Of the request's first `tokens` tokens, in that ticket's blocks. If in doubt, they equal no others."""
    try:
        place = ticket["remote_engine_id"], ticket["remote_block_ids"]
        adapter = request.lora_request and request.lora_request.lora_name
        embeds = None if request.prompt_embeds is None else request.prompt_embeds[:tokens]
        features = (each for each in request.mm_features if each.mm_position.offset < tokens)
        media = {each.mm_position.offset: _identity(config, each) for each in features}
        return Contents(tokens, _digest(place, adapter, request.all_token_ids[:tokens], embeds), media)
    except Exception as error:
        _warn_once(type(error).__name__)
        return Contents(tokens, os.urandom(8), {})


def has_its_media(request: Any) -> bool:
    """Whether each image or the like that the request lists is really there, to compute with."""
    return all(
        _tensors(each) and not _is_placeholder(each) and not getattr(each, "is_metadata_only", False)
        for each in request.mm_features
    )


@functools.cache
def _warn_once(error: str) -> None:
    logger.warning("kvpack cannot take a digest of a prompt (%s), so its ticket will not be used", error)


def _identity(config: Any, feature: Any) -> bytes | None:
    if _is_placeholder(feature):
        return None
    if (
        config.cache_config.enable_prefix_caching
        or config.model_config.multimodal_config.mm_processor_cache_gb
    ):
        return _digest(feature.identifier)
    # With no cache that needs a hash, vLLM only numbers them.
    return _digest(*(tensor for _, tensor in _tensors(feature))) if _tensors(feature) else os.urandom(8)


def _is_placeholder(feature: Any) -> bool:
    """Dynamo sends a decoder an embedding of the right shape that is filled with one number."""
    embeds = (tensor for name, tensor in _tensors(feature) if name.endswith("_embeds") and tensor.numel())
    return any(tensor.min() == tensor.max() for tensor in embeds)


def _tensors(feature: Any) -> list[tuple[str, Any]]:
    leaves = torch.utils._pytree.tree_leaves
    fields = sorted((feature.data or {}).items())
    return [(name, each) for name, field in fields for each in leaves(field.data) if torch.is_tensor(each)]


def _digest(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        is_tensor = torch.is_tensor(part)
        digest.update(msgspec.msgpack.encode(tuple(part.shape) if is_tensor else part))
        digest.update(part.contiguous().flatten().view(torch.uint8).numpy() if is_tensor else b"")
    return digest.digest()
