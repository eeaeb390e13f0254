"""Finds a stock peer's dtypes from its compatibility hash, since nothing else tells fp16 from bf16."""

import builtins
import copy
import itertools
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any

import vllm

from .._handoff.sides import FP8_DTYPES, Server, Side
from .names import Hash

_GUESSED = ("dtype", "vllm_version", "attn_backend_name", "is_hma_enabled")
_MODEL_DTYPES = ("torch.bfloat16", "torch.float16", "torch.float32")


def _import_unhashed(name: str, *args: Any) -> Any:
    return SimpleNamespace(hash_factors=dict) if name == "vllm.config.utils" else __import__(name, *args)


class Unhasher:
    def __init__(self, vllm_config: Any, own: Server, backends: set[str]) -> None:
        from vllm.config.utils import hash_factors

        # A private copy of vLLM's function, whose import makes it give what it would hash.
        stock = Hash.of().compute_nixl_compatibility_hash
        scope = stock.__globals__ | {"__builtins__": vars(builtins) | {"__import__": _import_unhashed}}
        factors_of = FunctionType(stock.__code__, scope, argdefs=stock.__defaults__)
        config, self._factors = copy.copy(vllm_config), dict[str, Any]()
        config.cache_config = copy.copy(config.cache_config)
        for dtype in {own.dtypes[1], "auto", "bfloat16", "float16", *FP8_DTYPES}:
            config.cache_config.cache_dtype = dtype  # which a draft model's factors have too
            self._factors[dtype] = factors_of(config, own.backend, "push" if own.settings.pushes else "pull")
        # From 0.36 the hash has the first attention layer's backend, which a hybrid's handshake may lack.
        self._hash, self._backends, factors = hash_factors, backends, self._factors[own.dtypes[1]]
        hashes = {hash_factors(factors | {"attn_backend_name": backend}) for backend in backends}
        if own.compatibility_hash not in hashes or not factors.keys() >= {*_GUESSED}:
            raise LookupError("vLLM's compatibility hash is not made as kvpack knows it")

    def complete(self, peer: Side) -> Side:
        """Tries the settings with which this server would have the peer's hash."""
        # A CPU build's version has a suffix, such as `+cpu`, that the GPU build on PyPI lacks.
        versions = {vllm.__version__, vllm.__version__.partition("+")[0]}
        guesses = itertools.product(_MODEL_DTYPES, versions, {peer.backend, *self._backends}, (True, False))
        for guess, (cache_dtype, factors) in itertools.product(guesses, self._factors.items()):
            if self._hash(factors | dict(zip(_GUESSED, guess, strict=True))) == peer.compatibility_hash:
                return replace(peer, dtypes=(guess[0], cache_dtype), is_cpu=guess[1].endswith("+cpu"))
        return peer
