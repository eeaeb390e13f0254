"""Decides whether this server takes a peer's blocks, and in which format each layer will arrive."""

from collections.abc import Iterator
from typing import NamedTuple

from .formats import STATE_ORDERS, UNKNOWN, UNMEASURED, LayerFormat, LocalCache, Peer, Refusal

_SAME_MODEL = "serve one model on both, with the same --hf-overrides and --speculative-config"
_SAME_RANKS = "give both the same --tensor-parallel-size"
_SAME_STATE = "give both the same --mamba-cache-dtype, --mamba-ssm-cache-dtype and --speculative-config"
_ROTARY_TOLERANCE = 0.01  # a table may be rounded to bf16


class Share(NamedTuple):
    """A piece of an axis that ranks divide among them, such as the heads."""

    peer_rank: int
    theirs: slice  # of that rank's part of the axis
    ours: slice


class Ranks(NamedTuple):
    """Which of a peer's tensor-parallel ranks hold what this rank needs. One count divides the other."""

    rank: int
    own_count: int
    peer_count: int

    def of_peer(self) -> range:
        first = self.rank * self.peer_count // self.own_count
        return range(first, first + max(1, self.peer_count // self.own_count))

    def shares_of_heads(self, theirs: int, ours: int) -> list[Share]:
        return list(self.shares(theirs, ours, may_repeat=1 in (theirs, ours)))

    def shares(self, theirs: int, ours: int, may_repeat: bool) -> Iterator[Share]:
        """Given the axis's length on a rank of each side. Ranks may repeat a piece that cannot be divided."""
        (fewer, whole), (more, piece) = sorted([(self.peer_count, theirs), (self.own_count, ours)])
        repeats, rest = divmod(more * piece, fewer * whole)
        if rest or whole % piece or (repeats > 1 and not may_repeat):
            raise ValueError(f"its ranks hold {self.peer_count} x {theirs}, not {self.own_count} x {ours}")
        pieces, peer_pieces = ours // piece, theirs // piece
        for at in range(pieces):
            place = (self.rank * pieces + at) * self.peer_count * peer_pieces // (self.own_count * pieces)
            rank, start = place // peer_pieces, place % peer_pieces * piece
            yield Share(rank, slice(start, start + piece), slice(at * piece, (at + 1) * piece))


class Admission(NamedTuple):
    peer: Peer
    converts: bool  # between two GPUs, blocks are taken as they are
    arriving: dict[str, LayerFormat]  # with the heads that this rank gets
    transposed: frozenset[str]  # the layers whose recurrent state arrives so


def admit(own: LocalCache, peer: Peer) -> Admission:
    """Raises `Refusal` unless the peer's blocks can be made right."""
    converts = own.is_cpu or peer.is_cpu or bool(peer.packed_layouts)
    _check_the_servers(own, peer, converts)
    _check_the_model(own, peer)
    if converts and (why := own.why_unsupported()):
        remedy = "use another --attention-backend or --block-size here, or route its requests to a CPU"
        raise Refusal("layout", f"kvpack cannot unpack them here, since {why}", remedy)
    arriving = {name: _arriving(own, peer, name) for name in own.layers}
    for name, theirs in arriving.items():
        (_check_convertible if converts else _check_alike)(own, theirs, own.layers[name])
    transposed = frozenset(name for name in own.states if _is_transposed(own, peer, name))
    return Admission(peer, converts, arriving, transposed)


def _check_the_servers(own: LocalCache, peer: Peer, converts: bool) -> None:
    if peer.release != own.release:
        cause = f"it runs vLLM {peer.release!r}, not {own.release!r}"
        raise Refusal("compatibility", cause, "run one release of vLLM on both")
    if peer.pushes != own.pushes:
        raise Refusal("compatibility", "only one of the two pushes", "give both the same connector")
    if converts and max(peer.context_ranks, own.context_ranks) > 1:
        raise Refusal("parallelism", "tokens are spread over ranks", "turn decode context parallelism off")
    if max(peer.tensor_ranks, own.tensor_ranks) % min(peer.tensor_ranks, own.tensor_ranks):
        cause = f"NIXL cannot map its {peer.tensor_ranks} ranks to {own.tensor_ranks}"
        raise Refusal("parallelism", cause, f"{_SAME_RANKS}, or one a multiple of the other's")
    for name, group in own.group_of.items():
        if name not in (peer.layers if name in own.layers else peer.states):
            raise Refusal("model", f"it has no layer like {name}", _SAME_MODEL)
        if peer.group_of[name] != group:
            remedy = "give --disable-hybrid-kv-cache-manager to both or neither"
            raise Refusal("layout", "its layers are in other cache groups", remedy)


def is_paired_on_purpose(own: LocalCache, peer: Peer) -> bool:
    return bool(own.checkpoint) and own.checkpoint == peer.checkpoint


def _check_the_model(own: LocalCache, peer: Peer) -> None:
    """All but its weights, which each ticket proves. Only one side may have loaded a vision tower."""
    for name, ours in own.rotary_tables.items():
        pairs = zip(peer.rotary_tables.get(name, ()), ours, strict=False)
        if any(abs(a - b) > _ROTARY_TOLERANCE for a, b in pairs):
            remedy = "give both the same --hf-overrides, and for LongRoPE the same --max-model-len"
            raise Refusal("model", "its keys are turned by another rotary table", remedy)
    # Releases of transformers differ in their keys, but one that an operator has added counts.
    keys = (own.model_config.keys() & peer.model_config).union(own.overridden, peer.overridden)
    for key in () if is_paired_on_purpose(own, peer) else sorted(keys):
        if (theirs := peer.model_config.get(key)) != (value := own.model_config.get(key)):
            raise Refusal("model", f"its model's {key} is {theirs!r}, not {value!r}", _SAME_MODEL)


def _arriving(own: LocalCache, peer: Peer, name: str) -> LayerFormat:
    ours, formats = own.layers[name], [rank.layers[name].as_stated(own.settings) for rank in peer.ranks]
    theirs, ranks = formats[0], Ranks(own.rank, own.tensor_ranks, peer.tensor_ranks)
    if any(each._replace(scales=theirs.scales) != theirs for each in formats):
        raise Refusal("layout", f"its ranks differ in how they hold {name}", "run them on like hosts")
    if theirs.layout == "rocm" and peer.tensor_ranks != own.tensor_ranks:
        raise Refusal("parallelism", f"NIXL cannot divide the pages of {theirs.backend} by head", _SAME_RANKS)
    try:
        shares = ranks.shares_of_heads(theirs.heads, ours.heads)
    except ValueError as error:
        raise Refusal("model", f"it has other KV heads ({error})", _SAME_MODEL) from None
    scales = tuple(
        tuple(scale for share in shares for scale in formats[share.peer_rank].scales[half][share.theirs])
        for half in range(len(theirs.scales))
    )
    return theirs._replace(heads=ours.heads, scales=scales)


def _check_convertible(own: LocalCache, theirs: LayerFormat, ours: LayerFormat) -> None:
    if theirs.layout == UNMEASURED:
        remedy = "use another there or, if its rows are plain, list it in kvpack_plain_backends"
        raise Refusal("backend", f"its backend {theirs.backend} cannot be measured", remedy)
    can_round = {theirs.dtype, ours.dtype} == {"float16", "bfloat16"}
    if theirs.dtype != ours.dtype and not (can_round and own.settings.convert_dtype):
        remedy = "give both the same --dtype, --kv-cache-dtype and --kv-cache-dtype-skip-layers"
        remedy += ", or set kvpack_convert_dtype" if can_round else ""
        remedy = "use a 16-bit cache on both" if "fnuz" in theirs.dtype + ours.dtype else remedy
        raise Refusal("dtype", f"they hold {theirs.dtype}, not {ours.dtype}", remedy)
    if theirs.layout == UNKNOWN:
        cause = f"its backend {theirs.backend} writes a layout that kvpack does not know"
        raise Refusal("layout", cause, "use another --attention-backend or --kv-cache-dtype there")
    if theirs.dims != ours.dims:
        raise Refusal("model", f"its keys and values have sizes {theirs.dims}, not {ours.dims}", _SAME_MODEL)


def _check_alike(own: LocalCache, theirs: LayerFormat, ours: LayerFormat) -> None:
    """One backend agrees with itself, even in a layout that kvpack does not know."""
    if theirs.layout not in (UNKNOWN, UNMEASURED):
        theirs = theirs._replace(backend=ours.backend)
    if theirs != ours:
        cause = f"a layer of its is {theirs}, not {ours}, and between GPUs nothing is converted"
        raise Refusal("layout", cause, "give both the same --attention-backend, --dtype and --kv-cache-dtype")


def _is_transposed(own: LocalCache, peer: Peer, name: str) -> bool:
    theirs, ours = peer.states[name], own.states[name]
    if theirs.shapes != ours.shapes:
        raise Refusal("state", f"its recurrent state is {theirs.shapes}, not {ours.shapes}", _SAME_STATE)
    if theirs.order != ours.order and {theirs.order, ours.order} != set(STATE_ORDERS):
        cause = f"kvpack cannot turn its recurrent state from the {theirs.order} order into the {ours.order}"
        raise Refusal("state", cause, "run both on one kind of device, or for a GDN model turn ReplaySSM off")
    return theirs.order != ours.order
