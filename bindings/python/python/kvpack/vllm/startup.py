"""Installs the plugin in a process, and decides which connector a server gets or that it must not start."""

import contextlib
import functools
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

import vllm
from vllm.platforms import current_platform

import kvpack

from . import compat, model
from .compat import is_a, replace_method
from .report import say_once
from .settings import BadSetting, Settings, wants_attention

_FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory"
_REGISTRY = "vllm.v1.attention.backends.registry"
_NIXL_PARTS = ["nixl.scheduler:NixlScheduler", "nixl.worker:NixlWorker"]
_extended: dict[str, type] = {}  # by name, which is how a MultiConnector finds a child's class for metrics


def install(mode: str) -> None:
    engine_args = pkgutil.resolve_name("vllm.engine.arg_utils:EngineArgs")
    replace_method(engine_args, "create_engine_config", functools.partial(_greet, mode))
    if _offers_attention(mode):
        register_attention()
    with contextlib.suppress(AttributeError, ImportError):  # which matters only to a server with a connector
        loader = pkgutil.resolve_name("vllm.model_executor.model_loader.base_loader")
        replace_method(loader, "initialize_model", _initialize_model)
        factory = pkgutil.resolve_name(_FACTORY)
        replace_method(factory, "get_connector_class", functools.partial(_choose, mode))
        replace_method(factory, "get_connector_class_by_name", lambda ask, it: _extended.get(it) or ask(it))


def register_attention() -> None:
    """Unless another plugin has put its own there."""
    registry = pkgutil.resolve_name(_REGISTRY)
    if not (entry := registry.AttentionBackendEnum.CPU_ATTN).is_overridden():
        registry.register_backend(entry, f"{__package__}.attention.Backend")


def _whose_attention(mode: str) -> str:
    """For the first line. The workers then say which layers they take."""
    if not (current_platform.is_cpu() and _offers_attention(mode)):
        return "vllm"
    return str(pkgutil.resolve_name(_REGISTRY).AttentionBackendEnum.CPU_ATTN.get_path().partition(".")[0])


def _offers_attention(mode: str) -> bool:
    return wants_attention() and (mode == "untested" or compat.is_supported(vllm.__version__))


def _choose(mode: str, stock: Any, config: Any) -> type:
    """vLLM asks this for every connector's class, also by module path and for a MultiConnector's children."""
    found: type = stock(config)
    keys = config.kv_connector_extra_config
    settings, is_nixl = Settings(keys), is_a(found, "NixlBaseConnector")
    if _why_unsupported(mode):
        return found
    if is_a(found, "MultiConnector"):
        for child in keys.get("connectors", ()):
            inherited = {key: value for key, value in keys.items() if key.startswith("kvpack")}
            child["kv_connector_extra_config"] = inherited | child.get("kv_connector_extra_config", {})
    elif is_nixl or (current_platform.is_cpu() and settings.store_layout == "plain"):
        found = _extended[found.__name__] = _extend(found, is_nixl)
    elif current_platform.is_cpu() and not settings.store_layout:
        cause = f"{found.__name__} may hold a GPU's plain rows or a CPU's packed ones, which look alike"
        remedy = 'set kvpack_store_layout to "native" if only like CPUs use it, or to "plain" if GPUs do too'
        raise BadSetting(f"{cause}. To fix it, {remedy}.")
    return found


def _initialize_model(stock: Any, *, vllm_config: Any, **options: Any) -> Any:
    """vLLM's loaders make a model with this. Only NIXL's peers will ask which it is."""
    module, transfer = stock(vllm_config=vllm_config, **options), vllm_config.kv_transfer_config
    if any(is_a(each, "NixlWorker") for each, _ in _connectors(transfer)):
        model.watch(vllm_config, options.get("model_config") or vllm_config.model_config, module)
    return module


@functools.cache
def _extend(stock: type, is_nixl: bool) -> type:
    """It keeps its name, by which vLLM goes for its own checks and defaults."""
    paths = _NIXL_PARTS if is_nixl else ["store.connector:Store"]
    parts = [pkgutil.resolve_name(f"{__package__}.{path}") for path in paths]
    return type(stock.__name__, (*parts, stock), {})


def _why_unsupported(mode: str) -> str | None:
    """For a server with a connector. On a CPU it raises instead, since vLLM alone would answer wrongly."""
    if mode == "untested":
        return None
    if not compat.is_supported(vllm.__version__):
        why = f"kvpack supports vLLM {compat.SUPPORTED}, not {vllm.__version__}"
    elif missing := compat.missing_names():
        why = f"kvpack needs {', '.join(missing)}, which this vLLM lacks"
    else:
        return None
    if current_platform.is_cpu() or mode == "strict":
        raise BadSetting(f"{why}. To fix it, install a supported release, or try KVPACK_VLLM=untested.")
    return why


def _greet(mode: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Plugins load in each of a server's processes, but only the first makes the configuration."""
    config = stock(*args, **kwargs)
    transfer = config.kv_transfer_config
    if transfer and transfer.kv_connector and (why := _why_unsupported(mode)):
        say_once(f"{why}, so this server runs as stock vLLM", logging.WARNING)
        return config
    connectors = list(_connectors(transfer))
    if mode == "strict" and not any(is_a(each, "NixlWorker") or layout for each, layout in connectors):
        rule = "--kv-transfer-config must name NixlConnector, or set kvpack_store_layout"
        raise BadSetting(f"KVPACK_VLLM is strict, but kvpack's connector is not in charge: {rule}")
    names = ", ".join(each.__name__ for each, _ in connectors) or "none"
    state = f"mode {mode}, vLLM {vllm.__version__}, connector {names}, attention {_whose_attention(mode)}"
    say_once(f"kvpack {kvpack.__version__} is loaded: {state}")
    return config


def _connectors(config: Any) -> Iterator[tuple[type, str]]:
    """Each one's class, and the layout that is stated for it."""
    if not (config and config.kv_connector):
        return
    found, keys = pkgutil.resolve_name(_FACTORY).get_connector_class(config), config.kv_connector_extra_config
    if not is_a(found, "MultiConnector"):
        yield found, Settings(keys).store_layout
    for child in keys.get("connectors", ()):
        yield from _connectors(type(config)(**child))
