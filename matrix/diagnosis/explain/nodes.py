"""Finds the node at which two sides' numbers part, from the errors of a model's variants. Pure."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from matrix.db.read import Row
from matrix.diagnosis.explain.question import NoExplanation
from matrix.steps._onnx_wire import OnnxNode

JUMP = 10
"""How many times larger than at its inputs an error must be at a node's outputs."""
MINOR = 30
"""A node whose error is this many times smaller than a later one's gives way to that."""
STILL_SHOWS = 1 / 3
"""The part of the outputs' error that must be left when every tensor is exposed."""
MOST_CHECKED, MOST_SUSPECTS, MOST_UNRUNNABLE = 8, 5, 8
Errors = Mapping[str, Row]
"""For each tensor that both sides wrote: `relative`, `absolute`, `problem` and `is_reshaped`."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Which tensors of a model are made outputs. With no field given, all are."""

    end: int | None = None
    """Only the nodes before this place run, and give what they hand on."""
    also: tuple[str, ...] = ()
    alone: int | None = None
    """Only this node runs, on inputs that are equal for both sides."""


@dataclass(frozen=True, kw_only=True)
class Jump:
    """A node at which the error grows."""

    place: int
    before: float
    after: Row
    """The error of its worst output."""
    is_own: bool | None = None
    """Whether it differs even on equal inputs. None if that is not known."""
    fused_with: tuple[OnnxNode, ...] = ()
    """The nodes before it whose outputs hide the error when they are exposed."""


@dataclass(kw_only=True)
class NodeSearch:
    """The search in one model, whose outputs are known to differ."""

    nodes: Sequence[OnnxNode]
    whole: Errors
    """Of the model's own outputs, with the model unchanged."""
    rounding: float
    """A relative error up to this is no difference."""
    measure: Callable[[Variant], Awaitable[Errors | None]]
    """None for a variant that does not run."""
    is_one_model: bool = True
    """Otherwise each side has its own conversion, and only the tensors' names connect them."""
    is_repeatable: bool = True
    """Whether two runs of one side give the very same outputs."""
    notes: list[str] = field(default_factory=list)

    async def run(self) -> list[Row]:
        """The suspects, the likeliest first. Raises `NoExplanation` if there is none."""
        exposed, error = await self.measure(Variant()), largest(self.whole)
        if not (exposed and largest(exposed, self.whole) >= STILL_SHOWS * error):
            if not self.is_one_model:
                raise NoExplanation("the two models do not show it with their tensors exposed.")
            how = "the fault does not show" if exposed else "the model does not run"
            self.notes.append(f"With every tensor exposed {how}, so the model was cut instead.")
            exposed = None
        jumps = self._jumps(exposed, self.rounding) if exposed else await self._jumps_by_cutting()
        strongest = sorted(jumps, key=lambda jump: -jump.after["relative"])
        some = [*jumps[: MOST_CHECKED // 2], *strongest[: MOST_CHECKED // 2]]
        checked = [await self._checked(jump) for jump in jumps if jump in some]
        if kept := [jump for jump in checked if jump.is_own is not False]:
            least = max(jump.after["relative"] for jump in kept) / MINOR
            kept.sort(key=lambda jump: jump.after["relative"] < least)
        elif self.is_one_model and self.is_repeatable:
            kept = await self._first_at_all(exposed) + checked[:1]
            self.notes.append(
                "No node errs by more than rounding may. This is the first whose output differs "
                "at all, and the model enlarges such differences."
            )
        if not kept:
            raise NoExplanation(
                f"the outputs differ by {error:.2g} of their size, but the error grows little by "
                f"little: no node makes it {JUMP} times larger."
            )
        return [self._row(jump) for jump in kept[:MOST_SUSPECTS]]

    async def _first_at_all(self, exposed: Errors | None) -> list[Jump]:
        if exposed:
            return [replace(jump, is_own=True) for jump in self._jumps(exposed, 0)[:1]]
        first = await self._cut_that_exceeds(0, len(self.nodes))
        return [replace(await self._with_fusion(first), is_own=True)]

    def _jumps(self, errors: Errors, rounding: float) -> list[Jump]:
        """In graph order, those from which the error reaches an output that differs."""
        if not self.is_one_model:  # One converter may keep a tensor in another layout.
            errors = {n: e for n, e in errors.items() if n in self.whole or not e["is_reshaped"]}
        level = {name: error["relative"] for name, error in errors.items()}
        reaches = {name for name in self.whole if level.get(name, 1) > rounding}
        for node in reversed(self.nodes):
            if reaches.intersection(node.outputs):
                reaches.update(n for n in node.inputs if level.get(n, 1) > rounding / JUMP)
        jumps = []
        for place, node in enumerate(self.nodes):
            before = max((level.get(name, 0) for name in node.inputs), default=0)
            level.update((name, before) for name in node.outputs if name not in errors)
            own = [errors[name] for name in node.outputs if name in errors and name in reaches]
            after = max(own, key=lambda error: error["relative"], default=None)
            if after and _is_jump(before, after, rounding):
                jumps.append(Jump(place=place, before=before, after=after))
        return jumps

    async def _jumps_by_cutting(self) -> list[Jump]:
        """Bisect for the shortest cut with a large error, and then for smaller errors before it."""
        jumps: list[Jump] = []
        end, error = len(self.nodes), largest(self.whole)
        while error > self.rounding:
            found = await self._cut_that_exceeds(max(self.rounding, error / JUMP), end)
            end, error = found.place, found.before
            if _is_jump(found.before, found.after, self.rounding):
                jumps.insert(0, await self._with_fusion(found))
        return jumps

    async def _cut_that_exceeds(self, limit: float, high: int) -> Jump:
        """A node before which a cut's error is within the limit, and after which it is not."""
        cuts = self._cuts
        low = 0
        while open_ := [end for end in range(low + 1, high) if cuts.get(end, {}) is not None]:
            if sum(errors is None for errors in cuts.values()) >= MOST_UNRUNNABLE:
                break
            end = open_[len(open_) // 2]
            if end not in cuts:
                cuts[end] = await self.measure(Variant(end=end))
            if (errors := cuts[end]) is not None:
                low, high = (low, end) if largest(errors) > limit else (end, high)
        if high > low + 1:
            first, last = self.nodes[low].label, self.nodes[high - 1].label
            raise NoExplanation(
                f"the error begins from {first} to {last}, and the cuts between them do not run."
            )
        after = max((cuts[high] or {}).values(), key=lambda error: error["relative"])
        return Jump(place=low, before=largest(cuts[low] or {}), after=after)

    async def _with_fusion(self, jump: Jump) -> Jump:
        partners: list[OnnxNode] = []
        for name in dict.fromkeys(self.nodes[jump.place].inputs):
            maker = self._makers.get(name)
            if maker and maker.inputs and len(partners) < MOST_SUSPECTS:
                errors = await self.measure(Variant(end=jump.place + 1, also=(name,)))
                if errors and largest(errors) * JUMP < jump.after["relative"]:
                    partners.append(maker)
        return replace(jump, fused_with=tuple(partners))

    async def _checked(self, jump: Jump) -> Jump:
        """A softmax, a rounding or an argmax may only enlarge a harmless difference."""
        if not self.is_one_model:
            return jump
        if jump.before == 0 or jump.fused_with:
            return replace(jump, is_own=True)
        errors = await self.measure(Variant(alone=jump.place))
        is_own = largest(errors) * JUMP >= jump.after["relative"] if errors else None
        return replace(jump, is_own=is_own)

    @cached_property
    def _cuts(self) -> dict[int, Errors | None]:
        return {0: {}, len(self.nodes): self.whole}

    @cached_property
    def _makers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs}

    def _row(self, jump: Jump) -> Row:
        node, after = self.nodes[jump.place], jump.after["relative"]
        return {
            "kind": "node",
            "name": node.label,
            "operator": node.operator,
            "index": node.position,
            "nodes": [each.label for each in (*jump.fused_with, node)],
            "indexes": [each.position for each in (*jump.fused_with, node)],
            "before": float(f"{jump.before:.4g}"),
            "after": float(f"{after:.4g}"),
            "share": round(min(1, (after - jump.before) / largest(self.whole)), 3),
            "max_error": jump.after["absolute"],
            "problem": jump.after["problem"] or None,
            "on_equal_inputs": jump.is_own,
        }


def largest(errors: Errors, names: Iterable[str] | None = None) -> float:
    """The largest relative error, of all tensors or of these."""
    chosen = errors if names is None else filter(errors.__contains__, names)
    return float(max((errors[name]["relative"] for name in chosen), default=0))


def _is_jump(before: float, after: Row, rounding: float) -> bool:
    return bool(after["relative"] > max(rounding, JUMP * before))
