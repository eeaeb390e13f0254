"""A worker's peers and loads. Every load takes one path: `start`, its transport, and `finish`."""

import contextlib
import time
from collections.abc import Iterator

from ..admit import admit, is_paired_on_purpose
from ..formats import LocalCache, Peer, Refusal
from ..model import Model
from ..report import Report
from ..tickets.orders import Load
from .conversion import Conversion, SameHostConversion

# In place of the digest of weights whose update has changed the fp8 scales that a server has announced.
RESCALED = "rescaled"


class Receiver:
    def __init__(self, own: LocalCache, model: Model, report: Report) -> None:
        self.own, self.report, self._model, self.weights = own, report, model, model.digest()
        self.peers: dict[str, Conversion | Refusal | None] = {}  # by engine; None if it is left to vLLM
        self.loads: dict[str, Load] = {}  # by request
        self._readable: set[str] = set()  # the engines from which a read has worked

    def prepare(self, peer: Peer) -> Conversion | Refusal:
        """On the handshake's thread."""
        try:
            admission, note = admit(self.own, peer), ""
            try:
                if self.own.pairs_blocks and self.own.settings.same_host:
                    return SameHostConversion(self.own, admission, "; read from shared memory")
            except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
                note = f"; through NIXL, since {error}"
            return Conversion(self.own, admission, note)
        except Refusal as refusal:
            return refusal.with_traceback(None)  # whose frames would keep shared memory attached

    def start(self, request: str) -> Load:
        """After the handshake. No transport may run for a load that has a refusal."""
        with self.failing_alone(load := self.loads[request]):
            if isinstance(outcome := self.peers[load.remote.engine_id], Refusal):
                load.refusal = outcome
            elif outcome:
                load.conversion = outcome
                self._check_the_weights(load)
        return load

    def _check_the_weights(self, load: Load) -> None:
        if not (promise := load.promise):
            raise Refusal("compatibility", "it has not confirmed the ticket", "have the router pass it whole")
        if RESCALED in (promise.weights, self.weights):
            raise Refusal("model", "a weight update has changed fp8 scales", "restart the updated server")
        is_same = promise.weights and promise.weights == self.weights
        if not (is_same or is_paired_on_purpose(self.own, load.conversion.peer)):
            cause = f"its weights are {promise.weights or 'unknown'}, and these {self.weights or 'unknown'}"
            remedy = "serve one checkpoint on both or, to pair these, give both the same kvpack_checkpoint"
            raise Refusal("model", cause, remedy)
        if load.lora_request and promise.adapter != self._model.adapter(load.lora_request):
            cause = f"its LoRA adapter {load.lora_request.lora_name!r} has other weights than this server's"
            raise Refusal("model", cause, "load the same adapter on both")

    def explain_failure(self, load: Load, error: object) -> None:
        """Only a read shows what a link can carry."""
        is_a_bug = isinstance(error, AssertionError | LookupError | TypeError | ValueError)
        is_from_a_gpu = self.own.is_cpu and load.conversion and load.conversion.peer.in_gpu_memory
        if is_from_a_gpu and not is_a_bug and load.remote.engine_id not in self._readable:
            cause = f"no read of its GPU memory has worked ({error!r}); over TCP none can without CUDA here"
            remedy = 'put "kv_buffer_device": "cpu" in its --kv-transfer-config'
            load.refusal = Refusal("memory", cause, remedy)

    def finish(self, request: str, has_arrived: bool) -> bool:
        """Makes a load's blocks ready for attention, and gives whether they are."""
        if not (load := self.loads.pop(request, None)):
            return has_arrived
        if has_arrived:
            self._readable.add(load.remote.engine_id)
            with self.failing_alone(load):
                self._convert(load)
        if load.refusal:
            self.report.refusal(load.remote.host, load.remote.port, load.remote.engine_id, load.refusal)
        elif has_arrived:
            return True
        self.wipe(load.blocks)
        return False

    def _convert(self, load: Load) -> None:
        if conversion := load.conversion:
            self._check_the_weights(load)  # which may have been replaced meanwhile
            start, written = time.perf_counter(), conversion.run(load)
            self.report.conversion(conversion, written, start)
        elif self.own.is_cpu:
            raise LookupError("vLLM read them without kvpack's knowledge")

    def wipe(self, blocks: list[list[int]]) -> None:
        """What arrived in them may hold NaN, which a CPU would read in the next owner's unused slots."""
        for name in self.own.layers if self.own.is_cpu else ():
            self.own.caches[name][blocks[self.own.group_of[name]]] = 0

    @contextlib.contextmanager
    def failing_alone(self, load: Load) -> Iterator[None]:
        """Whatever goes wrong with one request, the server goes on with the others."""
        try:
            yield
        except Exception as error:
            fault = Refusal("error", f"it could not convert them ({error!r})", "report this as a bug")
            load.refusal = error if isinstance(error, Refusal) else fault
