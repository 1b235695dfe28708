"""Which stages each stage needs."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from matrix.errors import InputError, way_out
from matrix.spec.schema import StageTable

Needs = Mapping[str, Sequence[str]]


def ancestry(tables: Sequence[StageTable], place: str) -> dict[str, tuple[str, ...]]:
    """Each stage's ancestors, nearest first, with the stages in an order in which they can run."""
    needs = _direct_needs(tables, place)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InputError(f'{place}: a cycle of stages, {cycle}. Drop a "needs".') from None
    found = {name: _ancestors(name, needs) for name in needs}
    return dict(sorted(found.items(), key=lambda item: len(item[1])))


def _direct_needs(tables: Sequence[StageTable], place: str) -> Needs:
    names = [table.name for table in tables]
    needs: dict[str, list[str]] = {}
    for index, table in enumerate(tables):
        stage = f'{place}, stage "{table.name}"'
        if table.name in needs:
            raise InputError(f"{stage}: two stages have this name. Rename one.")
        needs[table.name] = names[:index][-1:] if table.needs is None else table.needs
        for need in needs[table.name]:
            if need not in names:
                raise InputError(f'{stage}: it needs "{need}", no stage. {way_out(need, names)}')
    return needs


def _ancestors(name: str, needs: Needs) -> tuple[str, ...]:
    """No stage comes after one that it needs."""
    found = list(needs[name])
    for ancestor in found:
        found.extend(need for need in needs[ancestor] if need not in found)
    order = TopologicalSorter({stage: needs[stage] for stage in reversed(found)}).static_order()
    return tuple(reversed(list(order)))
