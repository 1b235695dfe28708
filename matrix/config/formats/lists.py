"""Readers of what `pip list` and `conda list` print, and of conda's environment.yml."""

import json
import re
from collections.abc import Iterator
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from matrix.config.formats.file import EnvironmentFile, file_name
from matrix.errors import InputError

ROW = re.compile(r"(\w[\w.-]*)\s+(\d\S*)(?:\s+(.*))?")
CONDA_ROW = re.compile(r"(\w[\w.-]*)\s+(\w\S*)\s+([\w.+]*[a-z_][\w.+]*|\d+)(?:\s+\S+)?")
CONDA_SPEC = re.compile(
    r"(?m)^\s*(@EXPLICIT|# platform: \w+-\w+|(\S+::)?[\w.-]+=\d[^=\s]*=[\w.]+)$"
)
HEADER = re.compile(r"(Package|Name)\s+Version\b.*|[-─=\s]+|`{3}\w*|@EXPLICIT")
TERMINAL_NOISE = re.compile(r"\[notice\]|[A-Z]+:|Note:|You should |Using Python |[$%>!(]")
"""How the lines begin that are copied from a terminal along with a list."""
JSON_LIST = re.compile(r"(?m)^\s*(?=\[\s*[{\]])")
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


def is_pip_list(text: str) -> bool:
    """Whether it has the header of `pip list`, or most of its lines are a name and a version."""
    return bool(re.search(r"(?m)^\s*Package\s+Version\b", text)) or _is_mostly(ROW, text)


def read_pip_list(file: EnvironmentFile) -> Iterator[str]:
    """The rows of `pip list`, in any of its column layouts."""
    unread = []
    for line in _lines(file.text):
        if row := ROW.fullmatch(line):
            path = re.search(r"(?:^|\s)(/.*?)(?:\s+/.*)?$", row[3] or "")
            is_editable = path and not re.search(r"(site|dist)-packages", path[1])
            yield file.requirement(path[1] if path and is_editable else f"{row[1]}=={row[2]}")
        elif re.fullmatch(r"[\w.-]+==\S+", line):
            yield file.requirement(line)
        else:
            unread.append(line)
    file.note_unread(unread)


def read_pip_json(file: EnvironmentFile) -> Iterator[str]:
    """The packages of `pip list --format json`."""
    for package in _json_list(file):
        path = package.get("editable_project_location") or ""
        entry = path if path.startswith("/") else package["name"] + f"=={package['version']}"
        yield file.requirement(entry)


def read_conda_json(file: EnvironmentFile) -> Iterator[str]:
    """The Python packages of `conda list --json`."""
    for package in _json_list(file):
        version, build = f"=={package['version']}", package["build_string"]
        yield from _conda_package(file, package["name"], version, build)


def is_conda_list(text: str) -> bool:
    """Whether it is what `conda list` prints: in columns, with `--export` or with `--explicit`."""
    has_header = re.search(r"(?m)^\s*# (packages in environment|Name\s+Version)", text)
    return bool(CONDA_SPEC.search(text)) or _is_mostly(ROW if has_header else CONDA_ROW, text)


def read_conda_list(file: EnvironmentFile) -> Iterator[str]:
    """The Python packages of `conda list`."""
    unread = []
    for line in _lines(file.text):
        line = re.sub(r"\s+#.*", "", line)
        if TERMINAL_NOISE.match(line):
            unread.append(line)
        elif row := CONDA_ROW.fullmatch(line):
            yield from _conda_package(file, row[1], f"=={row[2]}", row[3])
        elif re.fullmatch(r"\S+(\s*[<>=!~].*|\s+\d.*)?", line):
            yield from _conda_spec(file, line, str(file.path))
        else:
            unread.append(line)
    file.note_unread(unread)


def read_environment_yml(file: EnvironmentFile) -> list[str]:
    """The Python packages of an environment.yml, both conda's and pip's."""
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
    entries, from_pip = [], []
    from_conda: list[str] = []
    for key, value in top.value:
        if key.value == "dependencies":
            entries += items(value)
        elif key.value not in ("name", "channels", "prefix"):
            advice = " Give them with --env." * (key.value == "variables")
            file.note(f'"{text(key)}" is not applied.{advice}')
    for entry in entries:
        if not isinstance(entry, yaml.MappingNode):
            from_conda += _conda_spec(file, text(entry), place(entry))
            continue
        for key, value in entry.value:
            if key.value != "pip":
                raise InputError(f'{place(key)}: only "pip:" may stand here. Write NAME=VERSION.')
            # conda gives these to pip as a file beside this one. Blank lines keep their numbers.
            lines = ""
            for node in items(value):
                lines += "\n" * max(node.start_mark.line - lines.count("\n"), bool(lines))
                lines += re.sub(r"^(-r\s*)file:(//)?", r"\1", text(node))
            from_pip += file.reader.text(lines, file.path, file.folder)
    return [*_not_replaced(file, from_conda, from_pip), *from_pip]


def _not_replaced(
    file: EnvironmentFile, from_conda: list[str], from_pip: list[str]
) -> Iterator[str]:
    """conda's requirements, without those that pip, which runs after it, would replace."""
    later = {r.name: r for r in map(Requirement, from_pip) if not r.marker}
    for earlier in map(Requirement, from_conda):
        pips = later.get(earlier.name)
        if pips and (pips.url or (pips.specifier & earlier.specifier).is_unsatisfiable()):
            file.note(f"pip's {pips} replaces conda's {earlier}.")
        else:
            yield str(earlier)


def _conda_spec(file: EnvironmentFile, text: str, place: str) -> Iterator[str]:
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    if built := re.fullmatch(r"(.+)-([^-]+)-([^-]+)\.(conda|tar\.bz2)", file_name(text)):
        return _conda_package(file, built[1], f"=={built[2]}", built[3])
    try:
        spec = MatchSpec(text)
    except InvalidMatchSpecError as error:
        raise InputError(
            f'{place}: "{text}" is no conda package ({error}). Write one such as numpy=1.26.'
        ) from None
    name, version = spec.name.normalized or "", spec.version or "*"
    if "|" in version and name != "python":
        raise InputError(f'{place}: PyPI has no ranges with "|", as in "{text}". Keep one of them.')
    # `=1.26.4` is one release, where `=1.26` is a series.
    version = re.sub(r"^(\d+\.\d+\.\d+)\.\*$", r"\1", version)
    terms = (f"=={t}" if t[0].isalnum() else t for t in version.split(",") if t != "*")
    return _conda_package(file, name, ",".join(terms), spec.build)


def _conda_package(
    file: EnvironmentFile, name: str, specifier: str, build: str | None
) -> Iterator[str]:
    """Yield the requirement if it is a Python package, and no library with a namesake on PyPI."""
    if name == "python":
        if minor := re.fullmatch(r"==(\d+\.\d+)[^,|]*", specifier):
            file.python = minor[1]
        elif "|" in specifier:
            file.note(f"python {specifier} is not applied. Give --python.")
        else:
            file.require_python(specifier)
        return
    is_python = "py" in build if build and "*" not in build else not NOT_PYTHON.fullmatch(name)
    try:
        requirement = Requirement(name + specifier.replace("_", "."))
    except InvalidRequirement:
        is_python = False
    if is_python:
        yield file.requirement(str(requirement))
    else:
        file.binaries.append(name)


def _json_list(file: EnvironmentFile) -> Any:
    before, rest = JSON_LIST.split(file.text, maxsplit=1)
    packages, end = json.JSONDecoder().raw_decode(rest)
    if JSON_LIST.search(rest[end:]):
        raise ValueError("it holds two lists")
    file.note_unread(_lines(f"{before}\n{rest[end:]}"))
    return packages


def _lines(text: str) -> list[str]:
    """The text's lines, without blank ones, comments and a table's header."""
    lines = map(str.strip, text.splitlines())
    return [line for line in lines if line and line[0] != "#" and not HEADER.fullmatch(line)]


def _is_mostly(row: re.Pattern[str], text: str) -> bool:
    lines = [line for line in _lines(text) if not TERMINAL_NOISE.match(line)]
    return 2 * len(list(filter(row.fullmatch, lines))) > len(lines)
