"""News that the scheduler holds back from the engine, until it has been to the workers and back.

That lets the workers act first. It also makes the engine look at the connector's output in a step that would
otherwise have none.
"""

from dataclasses import dataclass, field
from typing import Any

from .sides import Group

_Blocks = list[list[int]]  # by transferred group


@dataclass
class Echo:
    sent: set[str] = field(default_factory=set)  # requests whose blocks can be freed
    received: set[str] = field(default_factory=set)  # requests whose load is over
    failed: set[str] = field(default_factory=set)  # which the workers must report themselves
    to_wipe: list[_Blocks] = field(default_factory=list)
    to_copy: list[tuple[_Blocks, _Blocks]] = field(default_factory=list)  # from, and to

    def aggregate(self, other: "Echo") -> "Echo":
        """Over ranks, and over steps."""
        return Echo(self.sent | other.sent, self.received | other.received)

    def copy_blocks(self, groups: list[Group], caches: dict[str, Any], num_blocks: int) -> None:
        for sources, destinations in self.to_copy:
            for group, source, destination in zip(groups, sources, destinations, strict=True):
                for name in group.layers:
                    blocks = caches[name].unflatten(0, (num_blocks, -1))  # the kernel's may be smaller
                    blocks[destination] = blocks[source]
