"""Which models a failure may hang on, and in which environments each is cut."""

from matrix.errors import InputError
from matrix.reduce.cutter import Cutter
from matrix.reduce.jury import Party
from matrix.reduce.source import Format, Source, own_inputs, route, sources
from matrix.reduce.toolbox import Irreducible, Toolbox

MOST_MODELS = 4


async def models(
    tools: Toolbox, bad: Party, good: Party | None, wanted: Format | None
) -> list[Source]:
    """The likeliest first, and at least one."""
    last, written = bad.work, {}
    if inputs := own_inputs(last):
        looking = tools.work("look", "look", last.spec, inputs)
        written = await tools.ask(looking, f"see what {last.stage} reads")
    found = list({str(source): source for source in sources(last, written)}.values())
    if not found:
        raise InputError(
            f"{last.stage} reads no ONNX or TensorFlow model that could be cut. It must be a file "
            "of the stage or the output of an earlier one, and not built by the command."
        )
    if not (found := [source for source in found if not good or _parts(source, bad, good)]):
        raise Irreducible(
            "the two sides differ only in how they make the model, so no one model sets them "
            "apart. With --cell, the failing side alone is reduced."
        )
    if not (chosen := [source for source in found if wanted in (None, source.format)]):
        kind = found[0].format
        raise InputError(f"--output: {found[0]} is for {kind.name}. End it in {kind.suffix}.")
    return chosen[:MOST_MODELS]


async def cutter_of(tools: Toolbox, source: Source, bad: Party, good: Party | None) -> Cutter:
    """Whatever wrote the model can read it. The failing stage is not trusted with the values."""
    last, kind = bad.work, source.format
    inputs = {stage: last.inputs[stage] for stage in source.stages}
    passed = [*(route(good.work)[::-1] if good else ()), *route(last)[-2::-1]]
    hosts = [await tools.host(kind.packages, [*inputs.values(), *passed, last], last)]
    if kind.runtimes:
        hosts.append(await tools.host(kind.runtimes, passed, last))
    return await Cutter.of(tools, source, tuple(hosts), inputs, str(source.path), source.beside)


def _parts(source: Source, bad: Party, good: Party) -> bool:
    """Whether the sides still differ once they read one model in its place, be it any."""
    ends = (source.chain(party.work, bad.work, "")[-1:] for party in (bad, good))
    return len({work.key for end in ends for work in end}) == 2
