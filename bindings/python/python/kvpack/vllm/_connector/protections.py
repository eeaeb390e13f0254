"""What kvpack does for a server, in parts that each stand alone, and the line that names those it lacks."""

import contextlib
from collections.abc import Iterator

from .._handoff.report import logger
from .._handoff.settings import BadSetting

ANNOUNCEMENT = "its fields in the handshake"
BLOCK_SIZE = "the check of a peer's block size"
CONFIRMING = "confirming its tickets to decoders"
CONVERSION = "conversion, zeroed tails and the check of a transfer's length"
HOST_BUFFER = "its host buffer and the copy to it"
HYBRIDS = "the checks of hybrid caches and recurrent state"
LOST_CHUNKS = "the fix for chunks that never reach a host buffer"
OTHER_CONNECTORS = "the check of other connectors"
PACKED_PEERS = "taking blocks that a GPU has packed"
PEERS = "all checks of a peer"
QUIET_REFUSALS = "refusals that have no traceback"
READ_BACK = "the fix for reading a chat's earlier turns into a host buffer"
SAME_HOST = "reading a peer's shared memory"
STOCK_DTYPE = "the check of the dtype of a peer that has no kvpack"
TICKETS = "the check that a ticket's blocks are the request's own"
UNPACKING = "taking a CPU's blocks"
WINDOW_EDGE = "the fix for the start of a sliding window"
IN_SCHEDULER = (CONFIRMING, LOST_CHUNKS, READ_BACK, TICKETS, WINDOW_EDGE)
IN_WORKER = (ANNOUNCEMENT, CONVERSION, HOST_BUFFER, PEERS)


class Protections(dict[str, str]):
    """Those that are off, and why."""

    @contextlib.contextmanager
    def setting_up(self, *protections: str) -> Iterator[None]:
        """At startup only. If vLLM is not as the block expects, those protections are off."""
        try:
            yield
        except BadSetting:
            raise
        except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
            self.update(dict.fromkeys(protections, repr(error)))

    def announce(self, mode: str) -> None:
        line = "; ".join(f"{protection} ({why})" for protection, why in self.items())
        if line and mode == "strict":
            raise RuntimeError(f"KVPACK_VLLM is strict, but kvpack would run without {line}")
        if line:
            logger.warning("kvpack runs without %s", line)
