"""The answers of `upgrade` and `bounds` as the JSON that is printed and stored."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrix.bisection.algorithms.holds import Hold, HoldReason, PassingSet
from matrix.bisection.algorithms.set_trials import StagePackage, VersionSet
from matrix.bisection.cause import PYTHON
from matrix.config import declared
from matrix.db.read import Row
from matrix.diagnosis.upgrade.bounds import BoundsResolver
from matrix.diagnosis.upgrade.environments import SetResolver, allows, of_stage
from matrix.diagnosis.upgrade.probes import SetRunner
from matrix.diagnosis.upgrade.subject import Subject
from matrix.envs.conda_specs import is_conda, without_build
from matrix.envs.lock import is_url
from matrix.host import redact

UNRESOLVED = "it needs what the declared limits rule out"


@dataclass(frozen=True, kw_only=True)
class AnswerWriter:
    """Puts a set that passed into words, with the reason for each package that is held."""

    subject: Subject
    resolver: SetResolver
    runner: SetRunner
    answer: PassingSet
    findings: Mapping[StagePackage, int]
    """The id of the finding of each package whose next release failed."""

    async def upgrade(self, before: VersionSet) -> Row:
        """`lock` and `held` for a command, and for a job those of each of its `stages`."""
        stages = {name: await self._stage(name, before) for name in self.resolver.needs}
        return next(iter(stages.values())) if self.subject.is_command else {"stages": stages}

    async def bounds(self, source: BoundsResolver) -> Row:
        """`bounds`, and the `lock` in which they passed together."""
        bounds = await asyncio.gather(*(self._bound(source, p) for p in source.direct))
        stages = {name: self._environment(name) for name in self.resolver.needs}
        sets = next(iter(stages.values())) if self.subject.is_command else {"stages": stages}
        return {"bounds": bounds, **sets}

    def _environment(self, stage: str) -> Row:
        packages = self.resolver.lock(self.answer.versions, stage).packages
        lock = {n: without_build(v) if is_conda(n) else redact(v) for n, v in packages.items()}
        return {"python": self.resolver.pythons[stage], "lock": lock}

    async def _stage(self, stage: str, before: VersionSet) -> Row:
        packages = [package for package in sorted(self.answer.versions) if package.stage == stage]
        held = list(filter(None, await asyncio.gather(*map(self._held, packages))))
        old, new = of_stage(before, stage), of_stage(self.answer.versions, stage)
        old.setdefault(PYTHON, new[PYTHON])
        changes = [
            {"package": name, "before": old.get(name), "after": new.get(name)}
            for name in sorted({*old, *new})
            if old.get(name) != new.get(name) and not is_url(new.get(name) or old[name])
        ]
        moved = {row["package"] for row in (*changes, *held)} & new.keys() - {PYTHON}
        return self._environment(stage) | {
            "changes": changes,
            "held": held,
            "uv_lock": self._uv_lock({name: new[name] for name in sorted(moved)}, stage),
        }

    def _uv_lock(self, moved: Mapping[str, str], stage: str) -> str:
        if self.subject.has_conda(stage):
            return ""
        # A project's lock also serves older Pythons, for which the very release may not exist.
        project, python = self.subject.project, self.resolver.pythons[stage]
        oldest = declared.oldest_python(project) if project else None
        sign = "==" if not oldest or python.startswith(f"{oldest}.") else "<="
        words = (w for name, v in moved.items() for w in ("--upgrade-package", f"{name}{sign}{v}"))
        return shlex.join(["uv", "lock", *words])

    async def _held(self, package: StagePackage) -> Row | None:
        version = self.answer.versions[package]
        if not (later := await self.resolver.after(package, version)):
            return None
        row = {"package": package.name, "version": version, "newest": later[-1].version}
        if hold := self._hold_of(package):
            others = of_stage(self.answer.versions, package.stage)
            reason = await self._reason(hold, others)
            is_own = reason["reason"] != HoldReason.CONFLICT
            return row | reason | {"constraint": f"{package.name}<{hold.next}" if is_own else None}
        release = next((r for r in later if r.is_installable), later[0])
        python = ".".join(self.resolver.pythons[package.stage].split(".")[:2])
        if limits := self.resolver.forbidding(package, release.version):
            places = list(dict.fromkeys(limit.place for limit in limits))
            wanted = f"{package.name}{limits[0].requirement.specifier}"
            reason = _reason(HoldReason.CONFLICT, release.version, f"{places[0]} asks for {wanted}")
            reason |= {"by": list(map(self._owner, places)), "declared": wanted}
        elif release.needs_other_python:
            why = f"no later release has a wheel for Python {python}"
            reason = _reason(HoldReason.CONFLICT, release.version, why) | {"by": [PYTHON]}
        else:
            reason = _reason(HoldReason.UNTESTABLE, release.version, "it has no file for Linux")
        return row | reason | {"constraint": None}

    def _owner(self, place: str) -> str:
        """The project's name for its own file, since `by` names packages where it can."""
        project = self.subject.project
        return (project.name if project and place == project.file.name else "") or place

    def _hold_of(self, package: StagePackage) -> Hold | None:
        return next((hold for hold in self.answer.holds if hold.package == package), None)

    async def _reason(self, hold: Hold, others: Mapping[str, str]) -> Row:
        reason = _reason(hold.reason, hold.next, "") | {"finding": self.findings.get(hold.package)}
        if hold.untestable:
            return reason | {"message": hold.untestable.reason}
        if proof := hold.proof:
            beside = [*proof.along, *filter(None, [proof.partner])]
            return reason | {
                "signature": proof.failure.signature,
                "message": self.runner.message(proof.versions, proof.failure),
                "with": {_name(p, hold.package.stage): proof.versions[p] for p in beside},
            }
        by, words = await self.resolver.forbidders(hold.package, hold.next, others)
        # A held package may be taken along only by way of another, which is then what forbids it.
        held = _names(hold.by)
        if by := [name for name in by if name in held] or by or held:
            return reason | {"by": by, "message": words}
        return reason | {"reason": HoldReason.UNTESTABLE, "message": words or UNRESOLVED}

    async def _bound(self, source: BoundsResolver, package: StagePackage) -> Row:
        requirement, lowest = source.direct[package], self.answer.versions[package]
        bound, hold = declared.lower_bound(requirement), self._hold_of(package)
        row: Row = {"package": package.name, "declared": bound, "lowest": lowest}
        row |= {} if self.subject.is_command else {"stage": package.stage}
        reason = _reason(None, None, "")
        if hold:
            wanted = {PYTHON, *(line.name for line in source.requirements(package.stage))}
            present = of_stage(self.answer.versions, package.stage)
            reason = await self._reason(hold, {n: v for n, v in present.items() if n in wanted})
        if not bound:
            verdict = "missing"
        elif hold and hold.proof and allows(requirement, hold.proof.release):
            verdict = "too low"
        elif hold and allows(requirement, hold.next):
            verdict = "untested"
        else:
            verdict = "right" if allows(requirement, lowest) else "could be lower"
        reason["previous"] = reason.pop("next")
        del reason["declared"]
        return row | {"verdict": verdict} | reason


def _reason(reason: HoldReason | None, release: str | None, message: str) -> Row:
    return {
        **{"reason": reason, "next": release, "signature": None, "by": [], "with": {}},
        **{"declared": None, "message": message, "finding": None},
    }


def _names(packages: Sequence[StagePackage]) -> list[str]:
    return sorted({package.name for package in packages})


def _name(package: StagePackage, stage: str) -> str:
    return package.name + f" in {package.stage}" * (package.stage != stage)
