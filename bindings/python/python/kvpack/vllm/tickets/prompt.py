"""Digests of all that a request's KV depends on, beside the model."""

import hashlib
import logging
import os
from typing import Any

import msgspec
import torch

from ..report import say_once
from .ledger import Contents


def contents(config: Any, request: Any, tokens: int) -> Contents:
    """Of the request's first `tokens` tokens. If in doubt, they equal no others."""
    try:
        adapter = request.lora_request and request.lora_request.lora_name
        embeds = None if request.prompt_embeds is None else request.prompt_embeds[:tokens]
        features = (each for each in request.mm_features if each.mm_position.offset < tokens)
        media = {each.mm_position.offset: _identity(config, each) for each in features}
        return Contents(tokens, _digest(adapter, request.all_token_ids[:tokens], embeds), media)
    except Exception as error:
        say_once(f"kvpack cannot digest a prompt ({type(error)}), so its ticket is not used", logging.WARNING)
        return Contents(tokens, os.urandom(8), {})


def has_its_media(request: Any) -> bool:
    """Whether each image or the like that the request lists is really there, to compute with."""
    return all(
        _tensors(each) and not _is_placeholder(each) and not getattr(each, "is_metadata_only", False)
        for each in request.mm_features
    )


def _identity(config: Any, feature: Any) -> bytes | None:
    if _is_placeholder(feature):
        return None
    caches_prefixes = config.cache_config.enable_prefix_caching
    if caches_prefixes or config.model_config.multimodal_config.mm_processor_cache_gb:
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
