"""A model's graph, whatever its format, and where a part of it meets the rest."""

from typing import Container, Dict, Iterable, List, NamedTuple, Sequence, Set

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "SHAPE", "RANK")


class GraphNode(NamedTuple):
    """An operator, with the names of the tensors that it reads and writes."""

    kind: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Part(NamedTuple):
    """Some nodes of a graph, and the tensors at their border."""

    nodes: List[int]
    """Their places in the whole graph, in its order."""
    inputs: List[str]
    constants: List[str]
    """What came from nodes that are gone, and depends on no input's values. A compiler needs a
    shape or a weight to stay constant, and would fail in another way if it were fed."""
    weights: List[str]
    outputs: List[str]


class Graph:
    """The nodes of a model. What they read that is no input and no output of one is a weight."""

    def __init__(self, nodes: Sequence[GraphNode], inputs: Sequence[str], outputs: Sequence[str]):
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self._makers = {name: at for at, node in enumerate(nodes) for name in node.outputs}
        self._readers: Dict[str, Set[int]] = {}
        for at, node in enumerate(nodes):
            for name in node.inputs:
                self._readers.setdefault(name, set()).add(at)
        self.order = self._depth_first()
        """The nodes, each close behind those that feed it. A run of them is thus connected."""

    def outline(self) -> Dict[str, object]:
        """What the driver needs of each node, in `order`: by which it also refers to them."""
        place = {at: number for number, at in enumerate(self.order)}
        nodes = [self.nodes[at] for at in self.order]
        return {
            "nodes": [node[:2] for node in nodes],
            "positions": self.order,
            "feeders": [
                [place[self._makers[name]] for name in node.inputs if name in self._makers]
                for node in nodes
            ],
        }

    def part(
        self, spans: Iterable[Sequence[int]], recorded: Container[str], *, ends_only: bool = False
    ) -> Part:
        """The nodes in these spans of `order`, less those that could not be fed.

        Its outputs are all that the rest could see of it, so that no wrong number is hidden and no
        fusion is prevented. `ends_only` leaves out those that the part itself reads.
        """
        kept = self._feedable({at for span in spans for at in self.order[slice(*span)]}, recorded)
        nodes = [self.nodes[at] for at in sorted(kept)]
        read = _distinct(name for node in nodes for name in node.inputs)
        outside = [name for name in read if self._makers.get(name) not in kept]
        varying = self._varying()
        inner = [name for name in outside if name in self._makers]
        shown = [
            name
            for node in nodes
            for name in self._seen_outputs(node, kept)
            if name in recorded and not (ends_only and name in read)
        ]
        return Part(
            nodes=sorted(kept),
            inputs=[name for name in outside if name in varying],
            constants=[name for name in inner if name not in varying],
            weights=[name for name in outside if name not in varying and name not in inner],
            outputs=_distinct([*(name for name in self.outputs if name in shown), *shown]),
        )

    def _feedable(self, kept: Set[int], recorded: Container[str]) -> Set[int]:
        """A sequence, or a tensor in a loop, has no value. So its readers go with its maker."""
        gone = [at for at in range(len(self.nodes)) if at not in kept]
        for at in gone:
            for name in self.nodes[at].outputs:
                starved = set() if name in recorded else kept & self._readers.get(name, set())
                kept -= starved
                gone.extend(starved)
        return kept

    def _seen_outputs(self, node: GraphNode, kept: Set[int]) -> Sequence[str]:
        if not any(name in self._readers or name in self.outputs for name in node.outputs):
            return node.outputs[:1]
        return [
            name
            for name in node.outputs
            if name in self.outputs or self._readers.get(name, set()) - kept
        ]

    def _varying(self) -> Set[str]:
        varying = set(self.inputs)
        for node in (self.nodes[at] for at in self.order):
            if node.kind not in SHAPE_READERS and not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        return varying

    def _depth_first(self) -> List[int]:
        """Without recursion, since a network can be thousands of nodes deep."""
        roots = [self._makers[name] for name in self.outputs if name in self._makers]
        stack = [(at, False) for at in reversed([*roots, *range(len(self.nodes))])]
        order, met = [], set()
        while stack:
            at, is_fed = stack.pop()
            if is_fed:
                order.append(at)
            elif at not in met:
                met.add(at)
                feeders = [self._makers[n] for n in self.nodes[at].inputs if n in self._makers]
                stack += [(at, True), *((feeder, False) for feeder in reversed(feeders))]
        return order


def _distinct(names: Iterable[str]) -> List[str]:
    return list(dict.fromkeys(names))
