"""Turns a job's `[[stages]]` into `Stage`s: their order, and each one's axes and requirements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from matrix import host
from matrix.config import steps
from matrix.config.axes.conda import CondaAxis
from matrix.config.axes.listed import EDGETPU_COMPILER, LIBEDGETPU, FoldersAxis, ImagesAxis
from matrix.config.formats.read import read_entry
from matrix.config.job import AxisSpec, Stage, find_axis, mentioned
from matrix.config.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from matrix.config.requirements import RequirementsReader
from matrix.config.schema import StageTable
from matrix.envs.conda_specs import is_conda, package_of, pypi_name
from matrix.errors import InputError, suggestion
from matrix.sandbox.images import is_ours
from matrix.steps._step import Package

Needs = Mapping[str, Sequence[str]]
Extras = dict[str, tuple[str, ...]]
"""The axes that a stage takes, each with its extras."""


@dataclass(frozen=True, kw_only=True)
class StageBinder:
    """Works out which axes and requirements each stage of a job takes."""

    tables: Sequence[StageTable]
    axes: Mapping[str, AxisSpec]
    folder: Path
    place: str
    reader: RequirementsReader
    requirements: tuple[str, ...]
    """Requirements for every stage."""
    constraints: tuple[str, ...]
    """Constraints for every stage."""
    memory: int | None
    uses_every_axis: bool

    def stages(self) -> dict[str, Stage]:
        """The stages by name, each after those that it needs. Every axis must be used."""
        tables = {table.name: table for table in self.tables}
        bound = {
            name: self._bind(tables[name], ancestors)
            for name, ancestors in _ancestry(self.tables, self.place).items()
        }
        for axis in self.axes:
            if not any(axis in stage.axes for stage in bound.values()):
                advice = self._how_to_use(axis)
                raise InputError(f'{self.place}, axis "{axis}": no stage uses it. {advice}')
        return bound

    def _how_to_use(self, axis: str) -> str:
        declared = {t.name: steps.declaration(t.uses) for t in self.tables if t.uses}
        for name, step in declared.items():
            if axis in step.options:
                return f"To vary that option: --param {axis}=A,B --set {name}.{axis}={{{axis}}}."
        tools = {n for step in declared.values() for p in step.packages for n in p.names}
        if self.axes[axis].installs and len(declared) == len(self.tables):
            return f"No step here installs it. {suggestion(axis, tools)}"
        return f'Name it in a stage\'s "packages" or as {{{axis}}}, or remove it.'

    def _bind(self, table: StageTable, ancestors: tuple[str, ...]) -> Stage:
        place = f'{self.place}, stage "{table.name}"'
        known = len(self.reader.constraints)
        named, fixed = self._packages(table, place)
        constraints = dict.fromkeys((*self.constraints, *self.reader.constraints[known:]))
        images = [name for name in named if isinstance(self.axes[name], ImagesAxis)]
        image = table.image or next((f"{{{name}}}" for name in images), None)
        if table.uses:
            self._add_step_packages(table, image, named, fixed, place)
        installs = {name: extras for name, extras in named.items() if self.axes[name].installs}
        self._refuse_shared_packages(installs, place)
        varied = {package: name for name in installs for package in self.axes[name].packages}
        requirements = []
        for line in (*fixed, *self.requirements):
            if not (line in self.reader.locked and self._yields_to_axis(line, varied)):
                requirements.append(line)
            elif not is_conda(line) and (extras := Requirement(line).extras):
                axis = varied[package_of(line)]
                installs[axis] = tuple(sorted({*installs[axis], *extras}))
        resources = table.resources.model_dump(exclude_none=True)
        device = resources.pop("device", "")
        texts = mentioned([*(table.run or ()), *table.options.values(), *table.env.values()])
        texts |= mentioned([image, device])
        taken = {*named, "date", *(() if table.python else ("python",))}
        used = [name for name in self.axes if name in taken or canonicalize_name(name) in texts]
        return Stage(
            name=table.name,
            step=table.uses,
            command=tuple(table.run or ()),
            options=table.options,
            ancestors=ancestors,
            axes=tuple(self.axes if self.uses_every_axis else used),
            installs=installs,
            requirements=tuple(requirements),
            constraints=tuple(c for c in constraints if not self._yields_to_axis(c, varied)),
            tools=tuple(name for name in named if isinstance(self.axes[name], FoldersAxis)),
            files=None if table.files is None else tuple(table.files),
            python=table.python,
            image=image,
            env=table.env,
            pass_env=tuple(table.pass_env),
            network=table.network,
            resources=resources,
            device=device,
            timeout=table.timeout or DEFAULT_TIMEOUT,
            memory=self.memory or resources.get("memory", DEFAULT_MEMORY),
            reserves_memory=bool(self.memory),
            fail_if_log=table.fail_if_log,
        )

    def _yields_to_axis(self, line: str, varied: Mapping[str, str]) -> bool:
        """Whether an axis varies the package of a file's pin or a constraint. The user is told."""
        if axis := varied.get(package_of(line)):
            self.reader.notes.append(host.redact(f'The axis "{axis}" takes the place of {line}.'))
        return bool(axis)

    def _packages(self, table: StageTable, place: str) -> tuple[Extras, list[str]]:
        """The axes that a stage takes, with their extras, and its other requirements."""
        named: Extras = {n: () for n, axis in self.axes.items() if self._is_default(axis, table)}
        fixed = []
        for entry in table.packages or ():
            for line in read_entry(entry, self.folder, place, self.reader):
                requirement = None if is_conda(line) else Requirement(line)
                name = package_of(line)
                plain = (
                    not (requirement.specifier or requirement.url) if requirement else line == name
                )
                if plain and (axis := self._axis_for([name], place)):
                    named[axis] = tuple(sorted(requirement.extras)) if requirement else ()
                else:
                    fixed.append(line)
        return named, fixed

    def _is_default(self, axis: AxisSpec, table: StageTable) -> bool:
        takes_all = table.run is not None and table.packages is None
        if axis.installs:
            return takes_all or (table.packages is None and self._is_library(axis))
        if not isinstance(axis, FoldersAxis | ImagesAxis) or self._is_claimed(axis):
            return False
        if axis.name == LIBEDGETPU:
            return takes_all or table.uses == "edgetpu-run"
        if isinstance(axis, FoldersAxis) or axis.name == EDGETPU_COMPILER:
            return takes_all or table.uses == "edgetpu"
        return table.image is None

    def _is_library(self, axis: AxisSpec) -> bool:
        """Whether it is a conda package that no stage names or uses, such as the BLAS of all."""
        declared = (steps.declaration(table.uses) for table in self.tables if table.uses)
        tools = {name for step in declared for p in step.packages for name in _canonical(p)}
        entries = [entry for table in self.tables for entry in table.packages or ()]
        is_named = any(find_axis(name, entries) for name in (axis.name, *axis.packages))
        is_tool = not tools.isdisjoint(map(pypi_name, axis.packages))
        has_user = any(map(is_conda, self.requirements))
        return isinstance(axis, CondaAxis) and has_user and not (is_named or is_tool)

    def _is_claimed(self, axis: AxisSpec) -> bool:
        """Whether some stage names this axis, so that it does not fall to the others."""
        return any(
            find_axis(axis.name, [*(table.packages or ()), *mentioned([table.image])])
            for table in self.tables
        )

    def _add_step_packages(
        self, table: StageTable, image: str | None, named: Extras, fixed: list[str], place: str
    ) -> None:
        """Give the step whatever it needs that its `packages` did not name."""
        packages = steps.declaration(table.uses or "", place).packages
        present = {pypi_name(name) for axis in named for name in self._names(axis)}
        present |= {pypi_name(package_of(line)) for line in fixed}
        common = {pypi_name(package_of(line)) for line in self.requirements}
        # A user's own image brings its own build of the tool.
        in_image = packages[0] if packages and self._is_own_image(image) else None
        for package in packages:
            if present & _canonical(package):
                continue
            axis = self._axis_for(package.names, place)
            axis = axis or self._axis_for(self._on_conda(package), place)
            if axis and self.axes[axis].installs:
                named[axis] = ()
            elif not (package.optional or common & _canonical(package) or package is in_image):
                fixed.append(package.names[0])

    def _on_conda(self, package: Package) -> list[str]:
        """The conda packages on the axes that are builds of a step's package."""
        names = (name for axis in self.axes.values() for name in axis.packages if is_conda(name))
        return [name for name in names if pypi_name(name) in _canonical(package)]

    def _is_own_image(self, image: str | None) -> bool:
        axis = find_axis((image or "").strip("{}"), self.axes)
        images = self.axes[axis].targets.values() if axis else [image or "cpu"]
        return not all(map(is_ours, images))

    def _names(self, axis: str) -> set[str]:
        return {canonicalize_name(name) for name in (axis, *self.axes[axis].packages)}

    def _axis_for(self, names: Iterable[str], place: str) -> str | None:
        """The axis that goes by one of these names or, failing that, installs one of them."""
        wanted = {canonicalize_name(name) for name in names}
        found = [axis for axis in self.axes if canonicalize_name(axis) in wanted]
        found = found or [axis for axis in self.axes if wanted & self._names(axis)]
        if len(found) > 1:
            raise InputError(f'{place}: both {" and ".join(found)} fit. Name one in "packages".')
        return found[0] if found else None

    def _refuse_shared_packages(self, installs: Iterable[str], place: str) -> None:
        owners: dict[str, str] = {}
        for axis in installs:
            for package in self.axes[axis].packages:
                if owners.setdefault(package, axis) != axis:
                    raise InputError(
                        f"{place}: the axes {owners[package]} and {axis} both give it {package}. "
                        'Name only one of them in its "packages".'
                    )


def _ancestry(tables: Sequence[StageTable], place: str) -> dict[str, tuple[str, ...]]:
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
                raise InputError(f'{stage}: it needs "{need}", no stage. {suggestion(need, names)}')
    return needs


def _ancestors(name: str, needs: Needs) -> tuple[str, ...]:
    """The stages that this one needs, directly or not, each before those that it needs itself."""
    found = list(needs[name])
    for ancestor in found:
        found.extend(need for need in needs[ancestor] if need not in found)
    order = TopologicalSorter({stage: needs[stage] for stage in reversed(found)}).static_order()
    return tuple(reversed(list(order)))


def _canonical(package: Package) -> set[str]:
    return {canonicalize_name(name) for name in package.names}
