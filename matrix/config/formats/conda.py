"""Readers of conda's files: environment.yml, `conda list`, conda-lock.yml and pixi.lock.

Each notes its conda packages in the file, and gives the requirements that stand for the whole file
on PyPI, which are the last resort.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from matrix.config.formats.file import EnvironmentFile, Table, file_name
from matrix.config.formats.lists import ROW, TERMINAL_NOISE, is_mostly, json_list, plain_lines
from matrix.config.job import ListedHashes
from matrix.envs.conda_specs import CondaSpec
from matrix.envs.index_settings import without_token
from matrix.errors import InputError

CONDA_ROW = re.compile(r"(\w[\w.-]*)\s+(\w\S*)\s+([\w.+]*[a-z_][\w.+]*|\d+|<pip>)(?:\s+(\S+))?")
CONDA_SPEC = re.compile(
    r"(?m)^\s*(@EXPLICIT|# platform: \w+-\w+|(\S+::)?[\w.-]+=\d[^=\s]*=[\w.]+"
    r"|\S+/(noarch|(linux|osx|win)-\w+)/\S+\.(conda|tar\.bz2)(#\S+)?)$"
)
NOT_PYTHON = re.compile(
    r"""_.* | .*-compiler | .*_(linux|osx|win)-.* | (cuda|r|xorg|font|fonts)-(?!python).*
    | lib(blas|cblas|lapack|openblas|ffi|gcc.*|gomp|stdcxx.*|png|tiff|xml2|uuid|zlib|protobuf)
    | blas | openblas | mkl | nomkl | intel-openmp | tbb | cuda | cudatoolkit.* | cudnn | nccl
    | cpuonly | pytorch-(cuda|mutex) | python[_-]abi | gcc | gxx | gfortran | clang | compilers
    | make | git | git-lfs | curl | wget | nodejs | openjdk | rust | go | perl | pandoc | ffmpeg
    | graphviz | hdf5 | jpeg | freetype | boost | eigen | openmpi | mpich | qt | tk | sqlite | xz
    | zlib | zstd | bzip2 | openssl | ca-certificates | ncurses | readline | tzdata | yaml
    | expat | icu | pkg-config | conda | mamba | vc | ucrt""",
    re.VERBOSE,
)
"""conda's packages that are no Python packages. PyPI has other projects under many of the names."""
ARCHIVE_NAME = re.compile(r"(.+)-([^-]+)-([^-]+)\.(conda|tar\.bz2)")
PLATFORM = "linux-64"


def read_conda_json(file: EnvironmentFile) -> Iterator[str]:
    """The packages of `conda list --json`."""
    is_table = file.text.lstrip().startswith("{")  # As micromamba prints it.
    for package in json.loads(file.text)["packages"] if is_table else json_list(file):
        _note_channel(file, package.get("channel") or "")
        version, build = f"=={package['version']}", package["build_string"]
        yield from _package(file, CondaSpec(package["name"].lower(), version, build))


def is_conda_list(text: str) -> bool:
    """Whether it is what `conda list` prints: in columns, with `--export` or with `--explicit`."""
    has_header = re.search(
        r"(?m)^\s*(# (packages in environment|Name\s+Version)|List of pack)", text
    )
    return bool(CONDA_SPEC.search(text)) or is_mostly(ROW if has_header else CONDA_ROW, text)


def read_conda_list(file: EnvironmentFile) -> Iterator[str]:
    """The packages of `conda list`."""
    unread = []
    for line in plain_lines(file.text):
        line = re.sub(r"\s+#.*", "", line)
        if TERMINAL_NOISE.match(line) and not ARCHIVE_NAME.fullmatch(file_name(line)):
            unread.append(line)
        elif row := CONDA_ROW.fullmatch(line):
            _note_channel(file, row[4] or "")
            build = "pypi_0" if row[3] == "<pip>" else row[3]
            yield from _package(file, _parsed(f"{row[1]}=={row[2]}={build}", str(file.path)))
        elif re.fullmatch(r"\S+(\s*[<>=!~].*|\s+\d.*)?", line):
            yield from _entry(file, line, str(file.path))
        else:
            unread.append(line)
    # conda-lock writes these into an explicit list, and gives them to pip.
    for entry in re.findall(r"(?m)^\s*# pip (\S+ ?(?:@|==) ?\S+)$", file.text):
        file.from_pip.append(file.requirement(entry))
        yield file.from_pip[-1]
    file.note_unread(map(without_token, unread))


def read_environment_yml(file: EnvironmentFile) -> list[str]:
    """The packages of an environment.yml, both conda's and pip's."""
    import yaml

    try:
        # Nodes keep their lines, their text (3.10 is no number) and keys that are given twice.
        # A file that was copied from a web page may have no-break spaces.
        top = yaml.compose(file.text.replace("\xa0", " "), yaml.SafeLoader)
    except yaml.YAMLError as error:
        message = str(error).replace('in "<unicode string>", ', "")
        raise ValueError(" ".join(message.split())) from None

    def place(node: yaml.Node) -> str:
        return f"{file.path}, line {node.start_mark.line + 1}"

    def items(node: yaml.Node) -> list[yaml.Node]:
        if not (isinstance(node, yaml.SequenceNode) or node.value == ""):
            raise InputError(f'{place(node)}: write a list here, with "- " before each entry.')
        return list(node.value)

    def text(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise InputError(f"{place(node)}: this is no requirement. Write one such as numpy<2.")
        return str(node.value)

    if not isinstance(top, yaml.MappingNode):
        raise ValueError('it has no key "dependencies"')
    entries = []
    from_conda: list[str] = []
    for key, value in top.value:
        if key.value == "dependencies":
            entries += items(value)
        elif key.value == "channels":
            for node in items(value):
                _note_channel(file, text(node))
        elif key.value not in ("name", "prefix"):
            advice = " Give them with --env." * (key.value == "variables")
            file.note(f'"{text(key)}" is not applied.{advice}')
    for entry in entries:
        if not isinstance(entry, yaml.MappingNode):
            from_conda += _entry(file, text(entry), place(entry))
            continue
        for key, value in entry.value:
            if key.value != "pip":
                raise InputError(f'{place(key)}: only "pip:" may stand here. Write NAME=VERSION.')
            # conda gives these to pip as a file beside this one. Blank lines keep their numbers.
            lines = ""
            for node in items(value):
                lines += "\n" * max(node.start_mark.line - lines.count("\n"), bool(lines))
                lines += re.sub(r"^(-r\s*)file:(//)?", r"\1", text(node))
            file.from_pip += file.reader.text(lines, file.path, file.folder)
    return _with_pip(file, from_conda)


def read_conda_lock(file: EnvironmentFile) -> list[str]:
    """What `conda-lock install` would install: the main and dev categories."""
    lock = _load(file)
    platform = _platform(file, [package["platform"] for package in lock["package"]])
    from_conda: list[str] = []
    left = []
    for package in (package for package in lock["package"] if package["platform"] == platform):
        if {"main", "dev"}.isdisjoint(
            package.get("categories") or [package.get("category", "main")]
        ):
            left.append(package["name"])
        elif package["manager"] == "conda":
            from_conda += _archive(file, package["url"], package.get("hash", {}))
        else:
            url = package.get("source") and package["source"].get("url")
            is_git = package["url"].startswith("git+")
            _from_pypi(file, package, package["url"] if is_git else url or "")
    file.note_left_out(left, "which only other categories need")
    return _with_pip(file, from_conda)


def read_pixi_lock(file: EnvironmentFile) -> list[str]:
    """What `pixi install` would install: the default environment."""
    lock = _load(file)
    environments = lock["environments"]
    name = "default" if "default" in environments else next(iter(environments), "default")
    if others := sorted(set(environments) - {name}):
        file.note(f"its environment {name} is used, and not {', '.join(others)}.")
    by_platform = environments[name]["packages"]
    subdirs = {p["name"]: p.get("subdir", p["name"]) for p in lock.get("platforms", ())}
    chosen = _platform(file, [subdirs.get(key, key) for key in by_platform])
    about = {p.get(key): p for p in lock["packages"] for key in ("conda", "pypi", "url", "path")}
    from_conda: list[str] = []
    entries: Sequence[Table] = next(
        v for k, v in by_platform.items() if subdirs.get(k, k) == chosen
    )
    for entry in entries:
        if url := entry.get("pypi"):
            is_indexed = url.startswith("http") and "direct+" not in url
            _from_pypi(file, about[url], "" if is_indexed else url.removeprefix("direct+"))
        elif ARCHIVE_NAME.fullmatch(file_name(url := entry.get("conda", ""))):
            from_conda += _archive(file, url, about.get(url, {}))
        else:
            file.note(f"left out {url or next(iter(entry.values()))}, which pixi builds itself.")
    return _with_pip(file, from_conda)


def _load(file: EnvironmentFile) -> Any:
    """A lock's YAML with all its values as text, since a version 3.10 is no number."""
    import yaml

    try:
        return yaml.load(file.text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _platform(file: EnvironmentFile, platforms: Sequence[str]) -> str:
    """The platform whose packages are taken: ours, or else the nearest."""
    if not platforms:
        raise ValueError("it has no packages")
    chosen = min(platforms, key=lambda name: (name != PLATFORM, not name.startswith("linux")))
    if chosen != PLATFORM:
        file.note(f"it has no packages for {PLATFORM}, so those for {chosen} are taken.")
    return chosen


def _from_pypi(file: EnvironmentFile, package: Table, url: str) -> None:
    if url and not re.match(r"https?://|git\+", url):
        entry = file.local_url(url)
    elif git := re.fullmatch(
        r"(git\+[^?#]+)(?:\?[^#]*)?#([0-9a-f]{40})", url
    ):  # As pixi writes it.
        inner = re.search(r"[?&](subdirectory=[^&#]+)", url)
        entry = f"{package['name']} @ {git[1]}@{git[2]}" + (f"#{inner[1]}" if inner else "")
    else:
        entry = f"{package['name']} @ {url}" if url else f"{package['name']}=={package['version']}"
    file.from_pip.append(file.requirement(entry))


def _with_pip(file: EnvironmentFile, from_conda: list[str]) -> list[str]:
    """conda's requirements without those that pip, which runs after it, replaces; and pip's."""
    later = {r.name: r for r in map(Requirement, file.from_pip) if not r.marker}
    kept = []
    for earlier in map(Requirement, from_conda):
        pips = later.get(earlier.name)
        if pips and (pips.url or (pips.specifier & earlier.specifier).is_unsatisfiable()):
            file.note(f"pip's {pips} replaces conda's {earlier}.")
        else:
            kept.append(str(earlier))
    return [*kept, *file.from_pip]


def _entry(file: EnvironmentFile, text: str, place: str) -> Iterator[str]:
    """Read a spec, or the URL or path of a package's file."""
    url, _, given = text.partition("#")
    if ARCHIVE_NAME.fullmatch(file_name(url)):
        given = given.removeprefix("sha256:")
        return _archive(file, url, {"sha256" if len(given) > 32 else "md5": given})
    channel, _, text = text.rpartition("::")
    _note_channel(file, channel)
    return _package(file, _parsed(text, place))


def _archive(file: EnvironmentFile, url: str, hashes: Mapping[str, str]) -> Iterator[str]:
    if not (built := ARCHIVE_NAME.fullmatch(file_name(url))):
        raise ValueError(f"{without_token(url)} is no conda package")
    _note_channel(file, url.rsplit("/", 2)[0] if url.count("/") > 1 else "")
    spec = _parsed(f"{built[1]}=={built[2]}={built[3]}", str(file.path))
    if listed := [(built[0], f"{n}:{hashes[n]}") for n in ("sha256", "md5") if hashes.get(n)]:
        file.conda_hashes.append(ListedHashes(str(file.path), str(spec), tuple(listed[:1])))
    return _package(file, spec)


def _parsed(text: str, place: str) -> CondaSpec:
    try:
        return CondaSpec.parse(text)
    except ValueError as error:
        raise InputError(
            f'{place}: "{text}" is no conda package ({error}). Write one such as numpy=1.26.'
        ) from None


def _note_channel(file: EnvironmentFile, channel: str) -> None:
    name = re.sub(r"/(noarch|(linux|osx|win)-\w+)$", "", without_token(channel).rstrip("/"))
    if name not in ("", "pypi", "<develop>", "<unknown>", "nodefaults"):
        file.channels.append(name)


def _package(file: EnvironmentFile, spec: CondaSpec) -> Iterator[str]:
    """Note the package, and yield its requirement on PyPI unless that would be a namesake."""
    # `=1.26.4` is one release, where `=1.26` is a series.
    terms = f"=={spec.pinned}" if spec.pinned else spec.version
    specifier = ",".join(f"=={t}" if t[0].isalnum() else t for t in terms.split(",") if t)
    line = None
    if spec.name == "python":
        file.python = spec.minor or file.python
        if not (spec.minor or "|" in specifier):
            file.require_python(specifier)
    elif "|" in specifier or not (line := _on_pypi(file, spec, specifier)):
        file.binaries.append(spec.name)
    if spec.build not in ("pypi_0", "dev_0"):
        file.from_conda[spec] = line
    elif line:
        file.from_pip.append(line)
    yield from filter(None, [line])


def _on_pypi(file: EnvironmentFile, spec: CondaSpec, specifier: str) -> str | None:
    if spec.build and "*" not in spec.build:
        is_python = "py" in spec.build or spec.build == "dev_0"
    else:
        is_python = not NOT_PYTHON.fullmatch(spec.name)
    try:
        requirement = Requirement(spec.name + specifier.replace("_", "."))
    except InvalidRequirement:
        return None
    return file.requirement(str(requirement)) if is_python else None
