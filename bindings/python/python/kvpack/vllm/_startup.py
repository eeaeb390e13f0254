"""Once for each server, before its model loads: says that kvpack is there, and what it does not cover."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import kvpack

from . import _internals
from ._connector import CONNECTORS
from ._internals import current_platform, logger, vllm
from ._releases import SUPPORTED


def install(mode: str) -> None:
    # Plugins load in each of a server's processes, but only the first makes the configuration.
    engine_args = _internals.engine_args
    stock = getattr(engine_args.create_engine_config, "without_kvpack", engine_args.create_engine_config)

    @functools.wraps(stock)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        vllm_config = stock(*args, **kwargs)
        transfer = vllm_config.kv_transfer_config
        _greet(mode, tuple(_connectors(vars(transfer))) if transfer else ())
        return vllm_config

    vars(create_engine_config)["without_kvpack"] = stock
    engine_args.create_engine_config = create_engine_config


def _connectors(config: Mapping[str, Any]) -> Iterator[str]:
    """Each connector's name, after its module if that is given, since it then bypasses kvpack's."""
    name, module = config.get("kv_connector"), config.get("kv_connector_module_path")
    if name and (module or name != "MultiConnector"):
        yield f"{module}.{name}" if module else name
    for child in config.get("kv_connector_extra_config", {}).get("connectors", ()):
        yield from _connectors(child)


@functools.cache
def _greet(mode: str, connectors: tuple[str, ...]) -> None:
    others = [name for name in connectors if name not in CONNECTORS]
    hazards = [
        f"kvpack does not see what the connector {name} loads, and plain rows in this server's packed cache "
        "give wrong answers"
        for name in others
        if current_platform.is_cpu()
    ]
    if mode == "strict" and len(others) == len(connectors):
        raise RuntimeError(
            "KVPACK_VLLM is strict, but kvpack's connector is not in charge: --kv-transfer-config must name "
            f"NixlConnector, with no module path, and names {', '.join(others) or 'no connector'}"
        )
    if mode == "strict" and hazards:
        raise RuntimeError(f"KVPACK_VLLM is strict, but {hazards[0]}")

    logger.info(
        "kvpack %s is loaded: mode %s, vLLM %s, connector %s",
        *(kvpack.__version__, mode, vllm.__version__, ", ".join(connectors) or "none"),
    )
    for hazard in hazards:
        logger.warning("%s. Let only CPU servers like this one fill it, or use NixlConnector.", hazard)
    if mode == "untested":
        logger.warning(
            "kvpack supports vLLM %s. On %s it leaves transfers to vLLM, and only refuses the peers that "
            "it can tell would give wrong answers.",
            *(SUPPORTED, vllm.__version__),
        )
