"""A stage with a cell's values filled in: its command, files, variables, image and requirements."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from matrix import host
from matrix.cache import git
from matrix.cache.files import File, snapshot
from matrix.config import steps
from matrix.config.axes.listed import ImagesAxis
from matrix.config.job import Axis, Job, Scalar, Stage, fill
from matrix.config.requirements import Project, path_from
from matrix.envs import cuda, sources
from matrix.envs.conda_specs import is_conda, pypi_name
from matrix.envs.lock import Recipe
from matrix.errors import InputError
from matrix.executor import outside_paths
from matrix.executor.devices import DEVICE_KINDS, ResourceDemand
from matrix.executor.task import FOLDER_MARKS
from matrix.runner.workspace import Files, Workspace, own_package
from matrix.sandbox.images import is_ours

Values = Mapping[str, str]
IMAGES = {"vulkan": "vulkan"}
"""For a command that asks for this kind of device."""


@dataclass(frozen=True, kw_only=True)
class StageLayout:
    """What a stage runs with, apart from its packages, for some values of the axes."""

    command: tuple[str, ...]
    files: tuple[File, ...]
    image: str
    demand: ResourceDemand


@dataclass
class StageLayouts:
    """Lays out a job's stages. It reads the user's files once, so that all cells see the same."""

    job: Job
    axes: Mapping[str, Axis]
    workspace: Workspace
    varied: Collection[str] = ()
    """The packages in which two freeze files differ."""
    pythons: dict[str, str] = field(default_factory=dict)
    """The interpreter of each stage that has no python axis."""
    _layouts: dict[object, StageLayout] = field(default_factory=dict)
    _snapshots: dict[object, tuple[File, ...]] = field(default_factory=dict)
    fixed_lines: dict[str, str] = field(default_factory=dict)
    """What `fixed` gives for each requirement so far."""

    def layout(self, stage: Stage, values: Values) -> StageLayout:
        """The stage's command, files, image and resources for these values."""
        # A value that is a path may reach the stage by its MATRIX_AXIS_ variable alone.
        used = {
            name: values[name]
            for name in stage.axes
            if stage.mentions(name) or values.get(name, "").startswith(("/", "../", "~/"))
        }
        key = (stage.name, *used.items())
        if key not in self._layouts:
            lay_out = self._step if stage.step else self._command
            self._layouts[key] = lay_out(stage, used, f'{self.job.place}, stage "{stage.name}"')
        return self._layouts[key]

    def recipe(self, stage: Stage, values: Values) -> Recipe:
        """What must be resolved to give the stage's environment for these values."""
        as_of = self.job.as_of
        if "date" in values:
            as_of = f"{values['date']}T23:59:59.999999+00:00"
        layout, requirements = self.layout(stage, values), self.requirements(stage, values)
        on_gpu = layout.demand.kind == "gpu"
        if on_gpu and stage.step:
            requirements = tuple(sorted(map(cuda.gpu_build, requirements)))
        return Recipe(
            python=self.pythons.get(stage.name) or values["python"],
            requirements=requirements,
            image=layout.image,
            as_of=as_of,
            cuda=on_gpu and is_ours(layout.image),  # A user's image brings its own.
            constraints=stage.constraints,
        )

    def requirements(self, stage: Stage, values: Values) -> tuple[str, ...]:
        """The stage's own requirements, and those of the axes that it installs."""
        pins = (self.axes[n].spec.requirement(values[n], x) for n, x in stage.installs.items())
        return tuple(sorted({self.fixed(line) for line in (*pins, *stage.requirements)}))

    def fixed(self, line: str) -> str:
        """The requirement with a branch as its commit, and a local path as its contents."""
        if is_conda(line):
            return line
        if line not in self.fixed_lines:
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            if requirement.url:
                requirement.url = self._fixed_url(requirement.url)
            self.fixed_lines[line] = str(requirement)
        return self.fixed_lines[line]

    def folder(self, axis: str, value: str) -> tuple[File, ...]:
        """The files that a value of a `folders` axis puts on PATH."""
        path = Path(self.job.axes[axis].targets[value])
        if path not in self._snapshots:
            self._snapshots[path] = snapshot(self.workspace.cache, self.workspace.tree(path))
        return self._snapshots[path]

    def variables(self, stage: Stage, values: Values) -> dict[str, str]:
        """The environment variables that the stage gets."""
        # A date reaches a stage only through its lock, so two dates with one lock share attempts.
        used = {n: values[n] for n in stage.axes if n != "date" or stage.mentions(n)}
        return {
            **{name: host.VARIABLES[name] for name in stage.pass_env if name in host.VARIABLES},
            **{name: fill(value, used) for name, value in stage.env.items()},
            **{axis_variable(name): value for name, value in used.items()},
            "MATRIX_NEEDS": " ".join(stage.ancestors),
        }

    def names(self, stage: Stage, text: str) -> bool:
        """Whether the text is in a stage's command, in its script or step, or in their imports."""
        command = " ".join(stage.command)
        words = [*stage.command, *re.split(r"[\s;&|'\"]+", command)]
        words += [f"{name.replace('.', '/')}.py" for name in re.findall(r" -m ([\w.]+)", command)]
        paths = [
            path_from(self.job.folder, word) for word in words if word.endswith((".py", ".sh"))
        ]
        sources = steps.sources(stage.step) if stage.step else {}
        paths += [path for name, path in sources.items() if name.startswith(steps.OWN)]
        scripts = {
            one for path in filter(os.path.isfile, paths) for one in steps.with_siblings(path)
        }
        return text in command or any(text.encode() in path.read_bytes() for path in scripts)

    def _step(self, stage: Stage, used: Values, place: str) -> StageLayout:
        name = stage.step or ""
        step = steps.declaration(name)
        options = steps.for_command(name, _filled(stage.options, used), place)
        files = self.workspace.matching(stage.files or (), place) | steps.sources(name)
        for option, value in options.items():
            if value and step.options[option].kind is Path:
                options[option] = self.bring(str(value), files, f'{place}, option "{option}"')
        files |= self._named_outside(stage, used, ())
        choice = step.choice(options)
        demand = _demand(stage, used, step.devices.get(choice, {}), place)
        if steps.is_built_in(name) and (threads := options.get("threads")) is not None:
            demand = _with_threads(demand, stage, int(threads), place)
        return StageLayout(
            command=(*steps.command(name), json.dumps(options)),
            files=self._snapshot(stage, files),
            image=self._image(stage, used) or step.images.get(choice, "cpu"),
            demand=demand,
        )

    def _command(self, stage: Stage, used: Values, place: str) -> StageLayout:
        files = dict(self.workspace.default if stage.files is None else {})
        files |= self.workspace.matching(stage.files or (), place)
        options = _filled(stage.options, used)
        for option, value in options.items():
            if re.search(r"[./]", str(value)) and (self.job.folder / str(value)).exists():
                options[option] = self.bring(str(value), files, place)
        command = [
            fill(_with_folders(w, [*used, *options]), {**used, **options}) for w in stage.command
        ]
        if (at := _script(command)) is not None:
            command[at] = "./" * (at == 0) + self.bring(command[at], files, place)
        if stage.files is None or "." in stage.files:
            paths = outside_paths.paths_in([*command, *(fill(v, used) for v in stage.env.values())])
            files |= self.workspace.named_inside(paths)
            self.workspace.mention_ignored(files, paths)
        files |= self._named_outside(stage, used, command)
        demand = _demand(stage, used, {}, place)
        return StageLayout(
            command=tuple(command),
            files=self._snapshot(stage, files),
            image=self._image(stage, used) or IMAGES.get(demand.kind, "cpu"),
            demand=demand,
        )

    def _named_outside(self, stage: Stage, used: Values, command: Sequence[str]) -> Files:
        """Copies of what the command and its variables name outside the working folder."""
        unmentioned = (value for name, value in used.items() if not stage.mentions(name))
        variables = (fill(value, used) for value in stage.env.values())
        paths = outside_paths.paths_in([*command, *variables, *unmentioned])
        if (image := self._image(stage, used)) and not is_ours(image):
            paths = [path for path in paths if not path.startswith("/")]  # They are the image's.
        return self.workspace.named_outside(paths)

    def bring(self, given: str, files: Files, place: str) -> str:
        """Add a file or folder to a stage's files, and return the name that it has there."""
        path = path_from(self.job.folder, given)
        if not path.exists():
            raise InputError(
                f'{place}: there is no file "{given}". Paths start from {self.job.folder}.'
            )
        name = self.workspace.name_of(path)
        if name in files and not files[name].samefile(path):
            name = f"outside-{len(files)}/{name}"
        files |= self.workspace.tree(path, name)
        return name

    def _snapshot(self, stage: Stage, files: Files) -> tuple[File, ...]:
        packages = {p for name in stage.installs for p in (name, *self.job.axes[name].packages)}
        key = (stage.name, *files.items())
        if key not in self._snapshots:
            packages |= {*self.varied}
            packages = {pypi_name(name) if is_conda(name) else name for name in packages}
            packages |= {*own_package(self.job.folder, stage, files, packages)}
            seen = self.workspace.without_shadows(files, sorted(packages))
            self._snapshots[key] = snapshot(self.workspace.cache, seen)
        return self._snapshots[key]

    def _image(self, stage: Stage, used: Values) -> str | None:
        axes = self.job.axes
        images = {n: axes[n].targets[v] for n, v in used.items() if isinstance(axes[n], ImagesAxis)}
        return stage.image and fill(stage.image, {**used, **images})

    def _fixed_url(self, url: str) -> str:
        cache = self.workspace.cache
        if match := git.GIT_URL.fullmatch(url):
            repository, commit = git.repository(cache, match["url"]), match["revision"] or "HEAD"
            if not re.fullmatch(r"[0-9a-f]{40}", commit):
                commit = repository.commit(commit)
            return f"git+{host.redact(match['url'])}@{commit}{match['fragment'] or ''}"
        if host.redact(url) != url:
            raise InputError(
                f"{host.redact(url)}: its credentials would be written into locks. "
                "Put them in ~/.netrc, or give its page as --find-links."
            )
        if not url.startswith("file:"):
            return url
        return keep_local(self.workspace, Path(unquote(urlsplit(url).path)))


def axis_variable(axis: str) -> str:
    """The variable that tells a stage its value of an axis."""
    return "MATRIX_AXIS_" + re.sub(r"\W", "_", axis).upper()


def keep_local(workspace: Workspace, path: Path) -> str:
    """The URL of a wheel or project as it is now. A build may take its version from git."""
    cache = workspace.cache
    if path.is_file() and path.suffix == ".whl":
        return sources.keep_local(cache, snapshot(cache, {path.name: path}))
    if not any((path / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(f"{path} is no wheel, and no folder with a pyproject.toml or setup.py.")
    tree = None if Project.at(path).states_version else git.working_tree(path)
    return sources.keep_local(cache, snapshot(cache, workspace.project(path)), tree)


def _filled(options: Mapping[str, Scalar], used: Values) -> dict[str, Scalar]:
    return {name: fill(v, used) if isinstance(v, str) else v for name, v in options.items()}


def _with_folders(word: str, taken: Collection[str]) -> str:
    """Mark `{in}` and `{out}`, unless an axis, an option or the word's own code has that name."""
    for name, mark in FOLDER_MARKS.items():
        binds = (
            rf"(?<![\w.-]){name}(, *\w+)* *:?=(?!=|.?\{{{name}\}})|\b(for|as|def \w+\() *{name}\b"
        )
        if name not in taken and not re.search(binds, word):
            word = re.sub(rf"(?<!\$)\{{{name}\}}", mark, word)
    return word


def _with_threads(demand: ResourceDemand, stage: Stage, threads: int, place: str) -> ResourceDemand:
    """A stage holds a core for each thread, unless it names its own `cpu`."""
    if threads < 1:
        raise InputError(f'{place}, option "threads": {threads} will not do. Give 1 or more.')
    return demand if "cpu" in stage.resources else replace(demand, cpu=float(threads))


def _demand(stage: Stage, used: Values, usual: Mapping[str, float], place: str) -> ResourceDemand:
    """A stage's resources. `usual` are its step's devices, for a stage that names none."""
    given, model = stage.resources, fill(stage.device, used)
    plain = ResourceDemand(cpu=float(given.get("cpu", 1)), memory=int(given.get("memory", 0)))
    amounts = {kind: given[kind] for kind in DEVICE_KINDS if kind in given} or usual
    kind = next((kind for kind in amounts if amounts[kind]), None)
    if not (amounts or stage.step) and (model or "device_memory" in given):
        raise InputError(f"{place}: it describes a device, but asks for none. Add gpu = 1.")
    if not kind or model.lower() == "cpu":
        return plain
    memory = int(given.get("device_memory", 0))
    return replace(plain, kind=kind, amount=float(amounts[kind]), model=model, device_memory=memory)


def _script(command: list[str]) -> int | None:
    """Which word names the user's own script, if it is plain to see."""
    if command[0].startswith("./"):
        return 0
    runs_file = len(command) > 1 and re.fullmatch(r"python[\d.]*|(ba)?sh", command[0])
    return 1 if runs_file and command[1].endswith((".py", ".sh")) else None
