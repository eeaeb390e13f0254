"""kvpack inside vLLM. Importing this needs neither vLLM nor torch."""

from .._native import reshape_and_cache
from ._handoff.settings import read_mode

__all__ = ["register", "reshape_and_cache"]


def register() -> None:
    """Replaces vLLM's CPU packer and extends its NIXL connectors, as far as `KVPACK_VLLM` allows."""
    if (mode := read_mode()) != "off":
        from ._connector import startup

        startup.install(mode)
