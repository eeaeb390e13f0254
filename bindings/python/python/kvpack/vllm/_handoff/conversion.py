"""Turns the blocks that NIXL brought from one peer into those that attention reads."""

from collections import defaultdict
from typing import Any

from . import moves
from .admission import Admission
from .pairing import Load, Pairing
from .sides import Form, Refusal, Server


class Conversion:
    """The blocks are converted where they lie, or on their way from this server's host buffer."""

    way = "nixl"  # by which they come, as the metrics name it

    def __init__(self, own: Server, admission: Admission) -> None:
        self.peer, self._own, self._admission, self._routes = admission.peer, own, admission, set[str]()
        if own.settings.pushes:
            self.way = "nixl_push"
        alike = defaultdict(list)  # layers that one call can take together
        for index, group in enumerate(own.groups):
            for name in group.layers:
                kind = own.forms.get(name), own.caches[name].shape, name in admission.matrices
                alike[index, admission.arriving.get(name), kind].append(name)
        self._alike = [(index, arriving, names) for (index, arriving, _), names in alike.items()]
        self._states = []
        for index, arriving, names in self._alike:
            if work := not arriving and moves.of_state(*self._sides(names), admission.matrices.get(names[0])):
                self._states.append((index, work, self._bytes_of(names)))
        self._prepare()

    def __str__(self) -> str:
        transposed = ["recurrent state transposed"] * bool(self._admission.matrices)
        return "; ".join(sorted(self._routes) + transposed)

    def is_mutual(self) -> bool:
        """Whether the peer could use this server's blocks too."""
        is_alike = self._admission.arriving == self._own.forms and not self._admission.matrices
        return is_alike or self.peer.converts

    def run(self, load: Load) -> int:
        """Gives the bytes written."""
        return self._convert(load, min(load.end, load.peer_tokens or load.end))

    def _prepare(self) -> None:
        own, self._calls = self._own, []
        self.pairing = Pairing(own, self.peer)
        try:
            for index, arriving, names in self._alike:
                if arriving:
                    self._calls.append((index, *self._attention(names, arriving), self._bytes_of(names)))
        except (RuntimeError, ValueError) as error:
            cause = f"this cache cannot be read as blocks of the peer's ({error})"
            remedy = "give both the same --block-size, and leave VLLM_KV_CACHE_LAYOUT unset"
            raise Refusal(self.peer, "block_size", cause, remedy) from None

    def _attention(self, names: list[str], arriving: Form) -> tuple[moves.Move, bool]:
        """And whether only a request's last block needs it, to zero the tail."""
        (sources, caches), form, ratio = self._sides(names), self._own.forms[names[0]], self.pairing.ratio
        _, heads, block_size, row = caches[0].shape
        self._add_route(arriving, block_size // ratio, form, block_size)
        as_written = [each.view(-1, heads, block_size // ratio, row) for each in sources]
        return moves.of_attention(as_written, arriving, caches, form), arriving == form and ratio == 1

    def _convert(self, load: Load, end: int) -> int:
        written = 0
        for index, move, only_the_tail, block_bytes in self._calls:
            group, blocks = self._own.groups[index], load.blocks[index]
            num_tokens = end - (load.table_lengths[group.position] - len(blocks)) * group.block_size
            if only_the_tail:
                full, num_tokens = divmod(num_tokens, group.block_size)
                blocks = blocks[full:]
            if blocks:
                move(blocks, num_tokens=num_tokens)
            written += len(blocks) * block_bytes
        return written + self._convert_states(load)

    def _convert_states(self, load: Load) -> int:
        for index, state_moves, _ in self._states:
            for move in state_moves:
                move(load.blocks[index])
        return sum(len(load.blocks[index]) * block_bytes for index, _, block_bytes in self._states)

    def _sides(self, names: list[str]) -> tuple[list[Any], list[Any]]:
        caches = self._own.caches
        return [(self._own.host_buffers or caches)[name] for name in names], [caches[name] for name in names]

    def _bytes_of(self, names: list[str]) -> int:
        return len(names) * int(self._own.caches[names[0]][0].nbytes)

    def _add_route(self, arriving: Form, peer_size: int, form: Form, block_size: int) -> None:
        cast = f", rounding {arriving.dtype} to {form.dtype}" if arriving.dtype != form.dtype else ""
        self._routes.add(f"{arriving.layout} of {peer_size} tokens to {form.layout} of {block_size}{cast}")
