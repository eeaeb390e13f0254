"""Every name of vLLM's that the plugin imports, overrides, replaces or reads. vLLM promises none of them.

The other modules import vLLM's objects from here, and a test holds this list to their code and to vLLM's.
Names that only some releases have are not here: they are in `_policies`, and one in `_chunks`.
"""

import logging
import pkgutil
from typing import Any

# Under vLLM's logger, so that it has the server's handlers and level.
logger = logging.getLogger("vllm.kvpack")

_CPU = "vllm.v1.attention.backends.cpu_attn"
_KV = "vllm.distributed.kv_transfer.kv_connector"
_CONNECTOR = f"{_KV}.v1.nixl:NixlConnector"
_WORKER = f"{_KV}.v1.nixl.pull_worker:NixlPullConnectorWorker"
_SCHEDULER = f"{_KV}.v1.nixl.pull_scheduler:NixlPullConnectorScheduler"
_SPECS = "vllm.v1.kv_cache_interface"
_STEP = "vllm.v1.core.sched.output"
_STATS = f"{_KV}.v1.nixl.stats"
_META = f"{_KV}.v1.nixl.metadata"

# What the plugin's code calls an object, where vLLM defines it, and the names that the plugin uses on it.
NAMES = (
    ("vllm", "vllm", "__version__"),
    ("current_platform", "vllm.platforms:current_platform", "is_cpu"),
    ("platform", "vllm.platforms.cpu:CpuPlatform", "pack_kv_cache"),
    # Attention. The backend's own name for its ops is the same in each release, unlike their module's.
    ("cpu_attn", _CPU, "_get_attn_isa ops"),
    ("ops", f"{_CPU}:ops", "cpu_attn_reshape_and_cache"),
    ("attention", "vllm.model_executor.layers.attention:Attention", "get_attn_backend impl"),
    ("attention", f"{_CPU}:CPUAttentionMetadataBuilder", "isa"),  # which sets it on each layer
    ("get_attn_backend", f"{_CPU}:CPUAttentionBackend", "get_name"),
    ("backend", f"{_CPU}:CPUAttentionBackend", "get_name"),
    ("impl", f"{_CPU}:CPUAttentionBackendImpl", "kv_cache_dtype"),
    ("specs", _SPECS, "MambaSpec"),
    ("spec", f"{_SPECS}:AttentionSpec", "head_size head_size_v"),
    ("spec", f"{_SPECS}:MambaSpec", "dtypes shapes"),
    # Configuration
    ("engine_args", "vllm.engine.arg_utils:EngineArgs", "create_engine_config"),
    ("vllm_config", "vllm.config:VllmConfig", "cache_config compilation_config kv_transfer_config"),
    ("vllm_config", "vllm.config:VllmConfig", "model_config parallel_config scheduler_config"),
    ("cache_config", "vllm.config:CacheConfig", "cache_dtype enable_prefix_caching"),
    ("compilation_config", "vllm.config:CompilationConfig", "static_forward_context"),
    ("model_config", "vllm.config:ModelConfig", "dtype"),
    ("scheduler_config", "vllm.config:SchedulerConfig", "disable_hybrid_kv_cache_manager"),
    ("kv_transfer_config", "vllm.config:KVTransferConfig", "get_from_extra_config"),
    ("kv_cache_config", f"{_SPECS}:KVCacheConfig", "transfer_group_ids"),
    # The connector, which is subclassed
    ("factory", f"{_KV}.factory:KVConnectorFactory", "_registry"),
    ("super", _CONNECTOR, "__init__ build_connector_meta register_kv_caches update_state_after_alloc"),
    ("super", _CONNECTOR, "get_handshake_metadata get_num_new_matched_tokens has_pending_push_work"),
    ("self", _CONNECTOR, "connector_scheduler connector_worker"),
    ("request", "vllm.v1.request:Request", "kv_transfer_params num_tokens request_id"),
    ("blocks", "vllm.v1.core.kv_cache_manager:KVCacheBlocks", "get_block_ids"),
    # Its worker: the methods that are replaced
    ("worker", _WORKER, "_nixl_handshake add_remote_agent _cleanup_remote_engine"),
    ("worker", _WORKER, "start_load_kv _read_blocks_for_req get_transfer_results"),
    ("worker", _WORKER, "post_process_device_kv_on_receive _log_failure"),
    # Its worker: what is read or called
    ("worker", _WORKER, "vllm_config kv_cache_config kv_transfer_config transfer_topo backend_name"),
    ("worker", _WORKER, "_TRANSFER_MODE _is_hma_required _layer_specs _physical_blocks_per_logical_kv_block"),
    ("worker", _WORKER, "device_kv_caches enable_heterogeneous_attn_post_process _mamba_ssm_size"),
    ("worker", _WORKER, "block_size _background_nixl_handshake _failed_recv_reqs _recving_metadata"),
    ("worker", _WORKER, "compat_hash enforce_compat_hash tp_rank world_size xfer_stats"),
    ("connector_worker", _WORKER, "xfer_stats"),
    # The host buffer
    (
        "worker",
        _WORKER,
        "use_host_buffer host_xfer_buffers host_buffer_kv_cache_layout set_host_xfer_buffer_ops",
    ),
    ("worker", _WORKER, "attn_backends use_mla"),
    ("scheduler", _SCHEDULER, "use_host_buffer kv_cache_config vllm_config _build_save_meta _reqs_need_save"),
    ("scheduler", _SCHEDULER, "_TRANSFER_MODE _prefill_backoff get_num_new_matched_tokens on_new_request"),
    ("scheduler_output", f"{_STEP}:SchedulerOutput", "scheduled_cached_reqs scheduled_new_reqs"),
    ("cached", f"{_STEP}:CachedRequestData", "new_block_ids num_computed_tokens req_ids"),
    ("started", f"{_STEP}:NewRequestData", "block_ids req_id"),
    ("parallel_config", "vllm.config:ParallelConfig", "decode_context_parallel_size"),
    ("parallel_config", "vllm.config:ParallelConfig", "prefill_context_parallel_size"),
    # The handshake
    ("call", f"{_WORKER}._nixl_handshake", "host port expected_engine_id"),
    ("call", f"{_WORKER}._nixl_handshake", "remote_dcp_size remote_pp_size remote_tp_size"),
    ("transfer_topo", f"{_KV}.utils:TransferTopology", "handshake_target_ranks"),
    ("network_utils", "vllm.utils.network_utils", "make_zmq_path"),
    ("nixl_utils", f"{_KV}.v1.nixl.utils", "zmq_ctx"),
    ("nixl_metadata", _META, "GET_META_MSG compute_nixl_compatibility_hash"),
    ("payload", f"{_META}:NixlHandshakePayload", "agent_metadata_bytes compatibility_hash"),
    ("agent", f"{_META}:NixlAgentMetadata", "attn_backend_name block_size kv_cache_layout"),
    ("agent", f"{_META}:NixlAgentMetadata", "engine_id region_mem_types ssm_sizes"),
    ("agent", f"{_META}:NixlAgentMetadata", "physical_blocks_per_logical_kv_block"),
    # Statistics
    ("nixl_stats", _STATS, "NixlKVConnectorStats NixlPromMetrics"),
    ("super", f"{_STATS}:NixlKVConnectorStats", "aggregate is_empty"),
    ("xfer_stats", f"{_STATS}:NixlKVConnectorStats", "record_failed_transfer"),
    ("super", f"{_STATS}:NixlPromMetrics", "observe"),
    ("self", f"{_STATS}:NixlPromMetrics", "_counter_cls _gauge_cls _histogram_cls"),
    ("self", f"{_STATS}:NixlPromMetrics", "_labelnames per_engine_labelvalues"),
    # A transfer
    ("metadata", f"{_META}:NixlConnectorMetadata", "reqs_to_recv"),
    ("meta", f"{_META}:ReqMeta", "local_block_ids remote"),
    ("remote", f"{_META}:RemoteMeta", "block_ids engine_id num_tokens"),
    ("results", f"{_KV}.v1.base:KVConnectorTransferResults", "failed_recving finished_recving"),
)


def __getattr__(name: str) -> Any:
    """Imports an object when it is used, so that a server without NIXL never imports that."""
    for known, path, _ in NAMES:
        if known == name:
            return pkgutil.resolve_name(path)
    raise AttributeError(name)
