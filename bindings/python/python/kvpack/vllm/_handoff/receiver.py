"""A worker's peers and loads: admits each peer once, and sees each load from its start to its end."""

import contextlib
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator

from .admission import Admission
from .conversion import Conversion
from .pairing import Load
from .recent import remember
from .report import Report
from .same_host import SameHostConversion
from .shared_buffer import NotShared
from .sides import Refusal, Server, Side
from .unconverted import Unconverted


class Receiver:
    def __init__(self, own: Server, report: Report, converts: bool, reads_shared: bool = False) -> None:
        self.own, self.report, self.converts, self._unconverted = own, report, converts, Unconverted(own)
        self._reads_shared = reads_shared
        self.peers: dict[str, Conversion] = {}  # by engine
        self.refused = OrderedDict[str, Refusal]()  # likewise
        # Likewise, each peer that sends from a GPU to this host, or None once a read has shown that it can.
        self._unproven = OrderedDict[str, Side | None]()
        self.loads: dict[str, Load] = {}  # by request
        self._paired: dict[str, Conversion | Refusal] = {}  # likewise, since a peer may go meanwhile
        self.ready: set[str] = set()  # the loads from shared memory that vLLM has yet to hear of

    def admit(self, engine_id: str, meet: Callable[[], Side], shake_hands: Callable[[], object]) -> object:
        """On the handshake's thread. A refusal keeps the engine's own handshake from running."""
        try:
            admission = Admission(self.own, meet(), self.converts)
            if conversion := self._from_shared_memory(admission) or self._through_nixl(admission):
                self.peers[engine_id] = conversion
            else:
                self.peers.pop(engine_id, None)
            agents = shake_hands()
        except Exception as error:
            self.peers.pop(engine_id, None)
            if isinstance(error, Refusal):
                remember(self.refused, engine_id, error, limit=256)
                self.report.refusal(error, is_request=False)
                traceback.clear_frames(error.__traceback__)  # which would keep shared memory attached
            else:
                self.refused.pop(engine_id, None)
            raise
        self.refused.pop(engine_id, None)
        if self.own.is_cpu and admission.peer.in_gpu_memory:
            remember(self._unproven, engine_id, self._unproven.get(engine_id, admission.peer), limit=256)
        self.report.admission(admission.peer, str(conversion or "as they are"), admission.doubts)
        return agents

    def _from_shared_memory(self, admission: Admission) -> Conversion | None:
        try:
            return SameHostConversion(self.own, admission) if self._reads_shared else None
        except Refusal:
            raise
        except NotShared as why:
            self.report.not_shared(admission.peer, str(why))
        except Exception as error:
            self.report.not_shared(admission.peer, f"its buffer cannot be read ({error!r})")
        return None

    def _through_nixl(self, admission: Admission) -> Conversion | None:
        admission.check_that_nixl_joins_ranks()
        if admission.arriving and self.converts:
            return Conversion(self.own, admission)
        if admission.arriving:
            self._unconverted.check(admission)
        return None

    def forget(self, engine_id: str) -> None:
        """Its loads that are under way keep their conversion."""
        if (conversion := self.peers.pop(engine_id, None)) and not self.own.pairs_blocks:
            for request, load in self.loads.items():
                if load.engine_id == engine_id:
                    self._paired[request] = conversion

    def conversion_of(self, request: str) -> Conversion | Refusal | None:
        load = None if self.own.pairs_blocks else self.loads.get(request)
        return self._paired.get(request) or (self.peers.get(load.engine_id) if load else None)

    def pair(self, request: str, conversion: Conversion) -> tuple[list[list[int]], int] | None:
        """The peer's blocks to read and the token after them, or None if the load must fail."""
        self._paired[request] = conversion
        with self._failing_alone(request, conversion.peer, "pair"):
            return conversion.pairing.peer_blocks(self.loads[request])
        return None

    def explain_failure(self, request: str, error: object) -> bool:
        """Gives whether kvpack will say why a read has failed. Only a read shows what a link can carry."""
        if isinstance(error, AssertionError | LookupError | TypeError | ValueError):  # not the link's fault
            return False
        load = self.loads.get(request)
        if not (load and (peer := self._unproven.get(load.engine_id))):
            return False
        cause = f"no read of its GPU memory has worked ({error!r}); over TCP none can without CUDA here"
        remedy = 'put "kv_buffer_device": "cpu" in its --kv-transfer-config'
        self._paired[request] = refusal = Refusal(peer, "memory", cause, remedy)
        remember(self.refused, load.engine_id, refusal, limit=256)
        return True

    def finish(self, request: str, has_arrived: bool) -> bool:
        """Makes a load's blocks ready for attention, and gives whether they are."""
        paired, load = self.conversion_of(request), self.loads.pop(request, None)
        if load and has_arrived and load.engine_id in self._unproven:
            self._unproven[load.engine_id] = None
            self.refused.pop(load.engine_id, None)
        if load and has_arrived and self.converts and (paired or self.own.layers):
            with self._failing_alone(request, paired.peer if paired else Side("a peer"), "convert"):
                if not isinstance(paired, Conversion):
                    raise LookupError("vLLM read them without kvpack's knowledge")
                start, written = time.perf_counter(), paired.run(load)
                self.report.conversion(paired.peer, paired.way, written, time.perf_counter() - start)
        at_handshake = self.refused.get(load.engine_id) if load and not has_arrived else None
        outcome = self._paired.pop(request, at_handshake)
        if isinstance(outcome, Refusal):
            self.report.refusal(outcome, is_request=True)
        elif has_arrived:
            return True
        self.wipe(load.blocks if load else [])
        return False

    def wipe(self, blocks: list[list[int]]) -> None:
        """What arrived in them may hold NaN, and would be the next owner's unused slots."""
        for group, ids in zip(self.own.groups, blocks, strict=False):
            for name in self.own.layers.keys() & group.layers:
                self.own.caches[name][ids] = 0

    @contextlib.contextmanager
    def _failing_alone(self, request: str, peer: Side, verb: str) -> Iterator[None]:
        """Whatever goes wrong with one request, the server goes on with the others."""
        try:
            yield
        except Exception as error:
            fault = Refusal(peer, "error", f"it could not {verb} them ({error!r})", "report this as a bug")
            self._paired[request] = error if isinstance(error, Refusal) else fault
