"""Finds a stock peer's dtypes from its compatibility hash, since nothing else tells fp16 from bf16."""

import builtins
import itertools
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any

import vllm

from .._handoff.sides import FP8_DTYPES, Server, Side
from .names import Hash

_GUESSED = ("dtype", "cache_dtype", "vllm_version", "attn_backend_name", "is_hma_enabled")
_DTYPES = ("torch.bfloat16", "torch.float16", "torch.float32"), ("auto", "bfloat16", "float16", *FP8_DTYPES)


def _import_unhashed(name: str, *args: Any) -> Any:
    return SimpleNamespace(hash_factors=dict) if name == "vllm.config.utils" else __import__(name, *args)


class Unhasher:
    def __init__(self, vllm_config: object, own: Server, backends: set[str]) -> None:
        from vllm.config.utils import hash_factors

        # A private copy of vLLM's function, whose import makes it give what it would hash.
        stock = Hash.of().compute_nixl_compatibility_hash
        scope = stock.__globals__ | {"__builtins__": vars(builtins) | {"__import__": _import_unhashed}}
        copy = FunctionType(stock.__code__, scope, argdefs=stock.__defaults__)
        self._factors = copy(vllm_config, own.backend, "push" if own.settings.pushes else "pull")
        # From 0.36 the hash has the first attention layer's backend, which a hybrid's handshake may lack.
        self._hash, self._backends = hash_factors, backends
        if own.compatibility_hash not in {hash_factors(self._factors | {_GUESSED[3]: b}) for b in backends}:
            raise LookupError("vLLM's compatibility hash is not made as kvpack knows it")
        if missing := set(_GUESSED) - self._factors.keys():
            raise KeyError(*missing)

    def complete(self, peer: Side) -> Side:
        """Tries the settings with which this server would have the peer's hash."""
        # A CPU build's version has a suffix, such as `+cpu`, that the GPU build on PyPI lacks.
        versions = {vllm.__version__, vllm.__version__.partition("+")[0]}
        for guess in itertools.product(*_DTYPES, versions, {peer.backend, *self._backends}, (True, False)):
            if self._hash(self._factors | dict(zip(_GUESSED, guess, strict=True))) == peer.compatibility_hash:
                return replace(peer, dtypes=guess[:2], is_cpu=guess[2].endswith("+cpu"))
        return peer
