"""Two things that a connector needs of vLLM's scheduler, and has no method for."""

import os
from typing import Any
from weakref import WeakSet

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from ..compat import replace_method

_failing: WeakSet[Any] = WeakSet()


def isolate(request: Any) -> None:
    """From now on it finds no other request's blocks in the prefix cache, and no other finds its."""
    request.cache_salt, request.block_hashes = os.urandom(16).hex(), []
    request.update_block_hashes()


def fail(request: Any) -> bool:
    """At the step's end, without its output, whatever `kv_load_failure_policy` says. True the first time."""
    is_new = request not in _failing
    _failing.add(request)
    return is_new


def _end_the_failing(stock: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    ended = [each for each in _failing if each.request_id in scheduler.requests and not each.is_finished()]
    for request in ended:
        scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
    outputs = stock(scheduler, *args, **kwargs)
    for request in ended:
        error = EngineCoreOutput(request.request_id, new_token_ids=[], finish_reason=FinishReason.ERROR)
        batch = outputs.setdefault(request.client_index, EngineCoreOutputs())
        batch.outputs.append(error)
        if (packed := getattr(batch, "packed_logprobs", None)) is not None:  # from 0.36, a start for each
            packed.cu_num_generated_tokens.append(len(packed.logprobs))
    return outputs


replace_method(Scheduler, "update_from_output", _end_the_failing)
