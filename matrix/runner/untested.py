"""The note on the cells that an offline run could not test, and on how to get what they need."""

import re
from collections.abc import Sequence
from dataclasses import replace

from matrix.envs.index_settings import BUNDLE_LACKS, CACHE_LACKS, RUN_CONNECTED, IndexSettings
from matrix.envs.installer import Installer
from matrix.executor.executor import Executor
from matrix.formatting import count, describe
from matrix.records import Result

LACKS = re.compile(rf"(?:{BUNDLE_LACKS}|{CACHE_LACKS}) (.*)\.\n")
MAX_LISTED = 12


def for_this_machine(installer: Installer, executor: Executor, python: str | None) -> IndexSettings:
    """The run's settings, whose `matrix bundle` names what this machine chose for itself."""
    indexes = installer.indexes
    own = {"--sandbox": installer.sandbox.kind, "--python": python, "--driver": executor.gpu_driver}
    given = indexes.arguments[: (*indexes.arguments, "--").index("--")]
    words = (word for flag in own if own[flag] and flag not in given for word in (flag, own[flag]))
    return replace(indexes, arguments=(*map(str, words), *indexes.arguments))


def lacked(result: Result) -> str | None:
    """What the bundle or the cache lacked for a cell that ended in an error, if that was why."""
    found = result.fault and LACKS.search(result.fault.message)
    return found[1] if found else None


def untested_note(results: Sequence[Result], indexes: IndexSettings) -> str:
    """Which cells were not tested, for want of what, and the one command that adds it all."""
    lines = dict.fromkeys(
        f"{'a probe' if r.cell.overrides else describe(r.cell.values) or r.stage} ({lacked(r)})"
        for r in results
    )
    more = f", and {len(lines) - MAX_LISTED:,} more" * (len(lines) > MAX_LISTED)
    why = BUNDLE_LACKS if indexes.bundle else CACHE_LACKS
    listed = f"{count(len(results), 'cell')} untested, since {why}"
    # The job's own arguments cover its cells. Only a probe can want what they do not.
    probes = (r.fault.message for r in results if r.fault and r.cell.overrides)
    additions = dict.fromkeys(a for said in probes for a in re.findall(r" --add '?([^\s']+)", said))
    remedy = indexes.how_to_add(additions) if indexes.bundle else RUN_CONNECTED
    return f"{listed} what is needed: {', '.join(list(lines)[:MAX_LISTED])}{more}. {remedy}"
