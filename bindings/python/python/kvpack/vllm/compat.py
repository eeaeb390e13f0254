"""The releases of vLLM that kvpack supports, what it needs of them, and how they differ. It needs no vLLM."""

import pkgutil
import re
from typing import Any, NamedTuple

# A name can stay and change its meaning, so CI runs the connector's tests on each of these.
TESTED = ["0.31", "0.32", "0.33", "0.34", "0.35", "0.36"]
SUPPORTED = f"{TESTED[0]} to {TESTED[-1]}"

NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
# Every private name that kvpack uses, and each method that vLLM would pass by in silence if it were renamed.
NAMES = {
    "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory": """
        get_connector_class get_connector_class_by_name""",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": """
        bind_gpu_block_pool bind_kv_cache_manager build_connector_worker_meta get_handshake_metadata
        get_transfer_results has_pending_push_work on_new_request register_kv_caches reset_cache
        save_kv_layer update_connector_output wait_for_save""",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_load_adapter",
    "vllm.model_executor.model_loader.base_loader": "initialize_model",
    "vllm.v1.core.sched.scheduler:Scheduler": "update_from_output",
    "vllm.v1.request:Request": "block_hashes cache_salt update_block_hashes",
    f"{NIXL}.pull_scheduler:NixlPullConnectorScheduler": """
        _kv_lease_duration _nixl_handshake_listener _prefill_backoff _reqs_need_save _stop_heartbeat
        use_host_buffer""",
    f"{NIXL}.pull_worker:NixlPullConnectorWorker": """
        _background_nixl_handshake _cleanup_remote_engine _failed_recv_reqs _get_new_notifs _log_failure
        _nixl_handshake _physical_blocks_per_logical_kv_block _read_blocks_for_req _recving_metadata
        _remote_agents _reqs_to_process _reqs_to_send add_remote_agent backend_name compat_hash copy_blocks
        enforce_compat_hash initialize_host_xfer_buffer post_process_device_kv_on_receive save_kv_to_host
        sync_recved_kv_to_device""",
    f"{NIXL}.push_worker:NixlPushConnectorWorker": """
        _deferred_push_inbox _do_send_reg_notif _handle_push_reg_notif _push_writer_wake""",
}
_BY_TOKEN = {"FullAttention", "SlidingWindow", "ChunkedLocalAttention"}


def release_of(version: str) -> str | None:
    """A nightly is numbered after the last release but is nearly the next, so it has none."""
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+|\.post\d+)*(\+.*)?", version)
    return release[1] if release else None


def is_supported(version: str) -> bool:
    return release_of(version) in TESTED


def missing_names() -> list[str]:
    return [f"{path}.{name}" for path in NAMES for name in NAMES[path].split() if not _has(path, name)]


def _has(path: str, name: str) -> bool:
    """An instance's attribute shows in the code of its class's methods."""
    try:
        owner = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    members = (each for base in getattr(owner, "__mro__", ()) for each in vars(base).values())
    codes = (each.__code__ for each in members if hasattr(each, "__code__"))
    return hasattr(owner, name) or any(name in code.co_names for code in codes)


class Group(NamedTuple):
    """Layers that share a block table."""

    position: int  # among all the cache's groups, transferred or not
    layers: dict[str, Any]  # with the engine's spec of each
    block_size: int
    is_by_token: bool = True  # block i holds the prompt's tokens from i * block_size on
    window: int | None = None
    chunk: int | None = None  # of chunked local attention


def read_groups(kv_cache_config: Any) -> list[Group]:
    """The transferred ones."""
    groups = []
    for position in kv_cache_config.transfer_group_ids:
        group = kv_cache_config.kv_cache_groups[position]
        if spec := getattr(group, "kv_cache_spec", None):  # up to 0.34
            specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
            policy = next(iter(specs.values()), spec)
            kind, block_size = type(policy), spec.block_size
        else:
            specs, policy = group.kv_cache_specs, group.manager_config.params
            kind, block_size = group.manager_cls, group.block_size
        kinds = {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in kind.mro()}
        # With the hybrid manager off, a layer's spec is full attention's, though it still names a window.
        window = policy.sliding_window if "SlidingWindow" in kinds else None
        chunk = policy.attention_chunk_size if "ChunkedLocalAttention" in kinds else None
        groups.append(Group(position, specs, block_size, bool(kinds & _BY_TOKEN), window, chunk))
    return groups


def blocks_per_id(nixl: Any, groups: list[Group]) -> frozenset[int]:
    """From 0.36 each group has a count of its own."""
    counts = getattr(nixl, "_physical_blocks_per_group", None)
    counts = counts or [nixl._physical_blocks_per_logical_kv_block] * len(groups)
    return frozenset([count for count, group in zip(counts, groups, strict=True) if group.is_by_token] or [1])


def count_blocks_singly(agent: Any) -> None:
    if hasattr(agent, "physical_blocks_per_group"):
        agent.physical_blocks_per_group = [1] * len(agent.physical_blocks_per_group)
    else:
        agent.physical_blocks_per_logical_kv_block = 1


def is_a(kind: type, base: str) -> bool:
    return any(each.__name__ == base for each in kind.mro())


def replace_method(owner: Any, name: str, replacement: Any) -> None:
    """The replacement gets vLLM's own function first. Plugins may load twice, so it replaces its like."""
    stock = getattr(getattr(owner, name), "without_kvpack", getattr(owner, name))

    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    vars(method)["without_kvpack"] = stock
    setattr(owner, name, method)
