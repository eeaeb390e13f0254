"""The private names of vLLM's that kvpack uses, with their types, in sets that are each needed together.

Code reaches them through `of`, so mypy holds it to these lists, and a missing name shows at startup.
"""

import inspect
import pkgutil
from collections.abc import Callable
from queue import Queue
from typing import Any, cast, get_args

from typing_extensions import Self

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_WORKER = f"{_NIXL}.pull_worker:NixlPullConnectorWorker"
_SCHEDULER = f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler"
_Blocks = list[list[int]]


class Names:
    at: str  # where vLLM defines them

    def __init_subclass__(cls, at: str) -> None:
        cls.at = at

    @classmethod
    def of(cls, owner: object = None) -> Self:
        """The owner, or else what is `at` that place. Raises if a name is gone or takes other arguments."""
        owner = pkgutil.resolve_name(cls.at) if owner is None else owner
        for name, kind in inspect.get_annotations(cls).items():
            if name not in getattr(owner, "__dataclass_fields__", ()):
                value, (parameters, *_) = getattr(owner, name), get_args(kind) or [None]
                if isinstance(parameters, list):
                    inspect.signature(value).bind(*parameters)
        return cast(Self, owner)


class Factory(Names, at="vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory"):
    _registry: dict[str, Callable[[], type]]


class Classes(Names, at=Factory.at):
    get_connector_class: Callable[[object], type]


class CpuAttention(Names, at="vllm.v1.attention.backends.cpu_attn"):
    _get_attn_isa: Callable[[object, int, int], str]


class SideChannel(Names, at=f"{_NIXL}.metadata"):
    GET_META_MSG: bytes


class Hash(Names, at=f"{_NIXL}.metadata"):
    compute_nixl_compatibility_hash: Callable[[object, str, str], str]


class Handshakes(Names, at=_WORKER):
    _nixl_handshake: Callable[..., object]


class Agents(Names, at=_WORKER):
    add_remote_agent: Callable[..., object]


class Failures(Names, at=_WORKER):
    _log_failure: Callable[..., None]


class Remote(Names, at=f"{_NIXL}.metadata:RemoteMeta"):
    engine_id: str
    block_ids: _Blocks
    num_tokens: int | None


class Transfer(Names, at=f"{_NIXL}.metadata:ReqMeta"):
    local_block_ids: _Blocks
    remote: Remote


class Counts(Names, at=f"{_NIXL}.stats:NixlKVConnectorStats"):
    record_failed_transfer: Callable[[], None]


class Reads(Names, at=_WORKER):
    _read_blocks_for_req: Callable[[str, Transfer], None]
    _background_nixl_handshake: Callable[[str, str, Transfer], None]
    _failed_recv_reqs: Queue[str]


class Arrivals(Names, at=_WORKER):
    _cleanup_remote_engine: Callable[..., None]
    post_process_device_kv_on_receive: Callable[..., None]
    xfer_stats: Counts


class Pushes(Names, at=f"{_NIXL}.push_worker:NixlPushConnectorWorker"):
    _xfer_blocks_for_req: Callable[[str, Transfer], None]


class StepLoads(Names, at=f"{_NIXL}.metadata:NixlConnectorMetadata"):
    reqs_to_recv: dict[str, Transfer]


class Notices(Names, at=_WORKER):
    nixl_wrapper: Any
    _remote_agents: dict[str, dict[object, str]]  # by engine, once its handshake has ended
    _engine_last_active: dict[str, float]
    _recving_metadata: dict[str, Transfer]  # of the loads that the scheduler waits for


class RemoteRequest(Names, at=Remote.at):
    request_id: str


class Agent(Names, at=f"{_NIXL}.metadata:NixlAgentMetadata"):
    engine_id: str
    agent_metadata: bytes


class Copy(Names, at=Transfer.at):
    local_physical_block_ids: _Blocks  # as each group's kernel counts them


class HostBuffer(Names, at=_WORKER):
    use_host_buffer: bool
    device_kv_caches: dict[str, Any]
    host_xfer_buffers: dict[str, Any]  # empty without a host buffer
    host_buffer_kv_cache_layout: str
    initialize_host_xfer_buffer: Callable[[dict[str, Any]], None]
    save_kv_to_host: Callable[[Any], None]
    sync_recved_kv_to_device: Callable[[str, Copy], None]
    copy_blocks: Any  # the platform's copy, once it is set


class Syncs(Names, at="vllm.utils.gpu_sync_debug"):
    gpu_sync_allowed: Callable[[], Any]  # outside which VLLM_GPU_SYNC_CHECK reports a wait for the GPU


class Saves(Names, at=_SCHEDULER):
    _reqs_need_save: dict[str, Any]  # the requests whose blocks go to a host buffer
    get_exchange_clipped_blocks: Callable[[_Blocks, bool], _Blocks]


class StepSaves(Names, at=f"{_NIXL}.metadata:NixlConnectorMetadata"):
    reqs_to_save: dict[str, Transfer]
    add_new_req_to_save: Callable[[str, _Blocks, object], None]


class Buffering(Names, at=_SCHEDULER):
    use_host_buffer: bool


class BlockHashes(Names, at="vllm.v1.core.kv_cache_utils"):
    get_group_id: Callable[[object], int]


class Backoff(Names, at=_SCHEDULER):
    _prefill_backoff: Callable[[], int]  # how many of a prompt's last tokens are left to the decoder


class Listener(Names, at=_SCHEDULER):
    _nixl_handshake_listener: Callable[..., None]
