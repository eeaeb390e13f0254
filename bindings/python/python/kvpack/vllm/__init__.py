"""kvpack inside vLLM. Only these two names are public, and importing them needs neither vLLM nor torch."""

from .._native import reshape_and_cache
from .settings import read_mode

__all__ = ["register", "reshape_and_cache"]


def register() -> None:
    """Extends vLLM's KV connectors and its CPU attention, unless `KVPACK_VLLM` is `off`."""
    if (mode := read_mode()) != "off":
        from . import startup

        startup.install(mode)
