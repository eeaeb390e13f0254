"""The scheduler's record of what a store may load or save, and so of what its plain mirror must hold.

A connector does not say which blocks it saves, or when it has read them. vLLM lets it save any computed block
of a request, and has it delay the freeing of the request if it must. So a block enters the mirror when it is
loaded or computed, and stays until its request is freed, even if a window or a preemption has dropped it.

Loaded tokens are packed when their load has ended. Other tokens are unpacked before a save: in a prompt every
token so far, and in decoding each block when it is full. A freed block's pages go back to Linux.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..compat import Group
from ..formats import NULL


class Span(NamedTuple):
    """Some of a request's tokens."""

    tables: list[list[int]]  # by transferred group, from the request's first token on
    start: int
    end: int

    def blocks(self, index: int, group: Group) -> list[int]:
        table = self.tables[index][self.start // group.block_size : -(-self.end // group.block_size)]
        return [block for block in table if block != NULL]

    def all_blocks(self, groups: list[Group]) -> list[int]:
        return [block for index, group in enumerate(groups) for block in self.blocks(index, group)]


@dataclass
class Step:
    """For the workers."""

    loads: dict[str, Span] = field(default_factory=dict)  # by request: those that end in a later step
    loads_now: list[Span] = field(default_factory=list)  # which attention reads in this step
    saves_first: list[Span] = field(default_factory=list)  # of no request that runs
    saves: list[Span] = field(default_factory=list)  # as each layer is done
    freed: list[int] = field(default_factory=list)


@dataclass
class _Progress:
    request: Any
    cached: int  # its tokens in the prefix cache
    loads_later: bool
    loaded: int = 0  # the tokens after those that the store puts in the mirror
    mirrored: int = 0


class MirrorPlanner:
    def __init__(
        self, groups: list[Group], tables: Callable[[str], Any], is_free: Callable[[int], bool]
    ) -> None:
        self._groups, self._tables, self._is_free = groups, tables, is_free
        self._block_size = min(group.block_size for group in groups)
        self._step, self._requests = Step(), dict[str, _Progress]()
        self._blocks_of = defaultdict[str, set[int]](set)
        self._finished: set[str] = set()  # requests that vLLM may not have freed yet
        self._loose: set[int] = set()  # blocks that no request holds, though the connector may

    def begin(self, request: Any, cached: int, loads_later: bool) -> None:
        """Whenever a request starts with no blocks, also after a preemption."""
        self._requests[request.request_id] = _Progress(request, cached, loads_later)

    def allocated(self, request: Any, count: int) -> None:
        """With room for the `count` tokens that the store will load."""
        name = request.request_id
        progress = self._requests.setdefault(name, _Progress(request, request.num_computed_tokens, False))
        if not count:
            return
        progress.loaded, tables = count, self._tables_of(name)
        span = Span(tables, progress.cached, progress.cached + count)
        self._hold(name, span._replace(start=0))  # a store may write the cached blocks too
        if progress.loads_later:
            self._step.loads[name] = span
        else:
            self._step.loads_now.append(span)

    def pin(self, position: int, block: int) -> None:
        """A block of the prefix cache that the connector has taken from the pool to save it."""
        for index, group in enumerate(self._groups):
            if group.position == position:
                tables = [[block] * (at == index) for at in range(len(self._groups))]
                self._step.saves_first.append(Span(tables, 0, group.block_size))
                self._loose.add(block)

    def finish(self, name: str, is_saving: bool) -> None:
        self._finished.add(name)
        if (progress := self._requests.pop(name, None)) and is_saving:
            self._step.saves_first += self._advance(progress, progress.request.num_computed_tokens)

    def next_step(self, scheduled: dict[str, int]) -> Step:
        for name, count in scheduled.items():
            progress = self._requests[name]
            request = progress.request
            end = request.num_computed_tokens + count
            if request.num_computed_tokens >= request.num_prompt_tokens:  # decoding, a block at a time
                end -= end % self._block_size
            self._step.saves += self._advance(progress, end)
        step, self._step = self._step, Step()
        step.freed = self._releasable()
        self._loose.difference_update(step.freed)
        return step

    def has_work(self) -> bool:
        return self._step != Step() or bool(self._releasable())

    def _releasable(self) -> list[int]:
        for name in [name for name in self._finished if not any(self._tables(name))]:
            self._finished.remove(name)
            self._loose |= self._blocks_of.pop(name, set())
        if self._loose:  # in most steps there are none
            self._loose.difference_update(*self._blocks_of.values())
        return list(filter(self._is_free, self._loose))

    def _advance(self, progress: _Progress, end: int) -> Iterable[Span]:
        """Tokens are computed again after a failed load or a rejected draft."""
        computed = progress.request.num_computed_tokens
        start, loaded_end = min(progress.mirrored, computed), min(progress.cached + progress.loaded, computed)
        has_load = progress.loaded and loaded_end > progress.cached
        ranges = [(start, progress.cached), (loaded_end, end)] if has_load else [(start, end)]
        progress.mirrored, progress.loaded = max(start, end), 0
        name = progress.request.request_id
        return [self._hold(name, Span(self._tables_of(name), *each)) for each in ranges if each[0] < each[1]]

    def _tables_of(self, name: str) -> list[list[int]]:
        tables = self._tables(name)
        return [list(tables[group.position]) for group in self._groups]

    def _hold(self, name: str, span: Span) -> Span:
        self._blocks_of[name].update(span.all_blocks(self._groups))
        return span
