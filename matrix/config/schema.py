"""The keys of a job file and the types of their values."""

import re
import shlex
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    WithJsonSchema,
    model_validator,
)

from matrix.config import steps
from matrix.config.job import Scalar
from matrix.errors import suggestion
from matrix.formatting import size_of

T = TypeVar("T")
NO_NUL, NAME, VARIABLE = r"^[^\x00]*$", r"^[A-Za-z0-9][A-Za-z0-9_-]*$", r"^[A-Za-z_][A-Za-z0-9_]*$"
PATTERNS = {
    NO_NUL: "Leave the NUL out",
    NAME: "Use A-Z, a-z, digits, - and _",
    VARIABLE: "Give a variable's name, such as MY_NAME",
}

STAGE_TABLES = ("with", "env", "resources")
HEADERS = {
    "axes": "under one [axes], in single brackets",
    **{
        name: f"with [[{name}]], in double brackets, above each one"
        for name in ("stages", "indexes", "exclude", "expect")
    },
}
"""How each table of a job is written."""
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string"}


def _text(value: object) -> object:
    """TOML's numbers, booleans and dates, as they were typed."""
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, list | dict) else str(value)


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f'"{pattern}" is not a regular expression: {error}') from None
    return pattern


def _words(command: object) -> object:
    try:
        return shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        raise ValueError(f"a quotation is not closed in: {command}") from None


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _table(axis: object) -> object:
    return axis if isinstance(axis, dict) else {"versions": axis}


class OrOne:
    """Tells the JSON Schema that a list of one may be written without its brackets."""

    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        listed = handler(core)
        return {"anyOf": [listed, listed["items"]]}


String = Annotated[str, Field(pattern=NO_NUL)]
Text = Annotated[String, BeforeValidator(_text, json_schema_input_type=Scalar)]
Several = Annotated[list[T], BeforeValidator(_listed), OrOne]
Command = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(_words, json_schema_input_type=str | list[Text]),
]
Regex = Annotated[str, AfterValidator(_regex)]
Size = Annotated[
    int,
    BeforeValidator(size_of),
    Field(ge=16 << 20),
    WithJsonSchema({"type": ["string", "integer"]}),
]
Name = Annotated[str, Field(pattern=NAME)]
Variable = Annotated[str, Field(pattern=VARIABLE)]


def _key(description: str, default: object = None) -> Any:
    """An optional key of a table, with the text that an editor shows for it."""
    return Field(default, description=description)


class Table(BaseModel):
    """A table of a job file, which refuses unknown keys with advice."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, dict) else ():
            if key not in keys:
                raise ValueError(f'there is no key "{key}". {_advice(cls, key, table[key], keys)}')
        return table


def _advice(owner: type[Table], key: str, value: object, keys: list[str]) -> str:
    """What to do about an unknown key, which may be a right one under the wrong header."""
    stage_keys = [field.alias or name for name, field in StageTable.model_fields.items()]
    if owner is JobTable and key in stage_keys:
        header = f", as [stages.{key}]" * (key in STAGE_TABLES)
        return f"It belongs to a stage: write it below that stage's [[stages]]{header}."
    if owner is not JobTable and key in JobTable.model_fields:
        return f"It belongs to the job: write it {HEADERS.get(key, 'above the first [header]')}."
    if owner is StageTable and isinstance(value, dict) and {"run", "uses"} & set(value):
        return f'Begin each stage with [[stages]], and then name = "{key}".'
    if owner is JobTable and isinstance(value, dict | list):
        meant = "axes" if key == "axis" else next(iter(get_close_matches(key, HEADERS)), None)
        if meant:
            return f'Did you mean "{meant}"? Write it {HEADERS[meant]}.'
    return suggestion(key, keys)


class AxisTable(Table):
    """One axis under `[axes]`."""

    package: String | None = _key("Default: the axis's name.")
    conda: String | None = _key("A package on conda's channels, in place of one on PyPI.")
    versions: Text | list[Text] | None = _key("A list, a range, latest:N or all.")
    values: Several[Text] | None = _key("The values of a parameter.")
    git: String | None = _key("A repository's URL or path.")
    revisions: Text | list[Text] | None = _key("A list of commits, or OLD..NEW.")
    requirements: Several[String] | None = _key("Alternatives, in order.")
    folders: dict[str, String] | None = _key("A folder for each value, which is put on PATH.")
    images: dict[str, String] | list[String] | None = _key("Container images.")

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = ("versions", "values", "revisions", "requirements", "folders", "images")
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(kinds)}")
        if not getattr(self, given[0]):
            raise ValueError(f"{given[0]} is empty. Give at least one")
        if self.conda is not None and (self.package or not self.conda or not self.versions):
            raise ValueError("conda names the package of versions, and takes the place of package")
        if (self.git is None) != (self.revisions is None):
            raise ValueError("git and revisions go together")
        return self


class Resources(Table):
    """A stage's `resources`."""

    cpu: Annotated[float, Field(ge=0.001)] | None = _key("Cores.")
    gpu: Annotated[float, Field(ge=0)] | None = _key("NVIDIA GPUs, or a share of one.")
    vulkan: Annotated[float, Field(ge=0)] | None = _key("Vulkan devices, or a share of one.")
    edgetpu: Annotated[int, Field(ge=0)] | None = _key("Edge TPUs.")
    memory: Size | None = _key("Such as 2GB.")
    disk: Size | None = _key("The most that it may write, such as 100GB.")
    device: Text | None = _key("Words of the device's model, such as A100, or {axis}.")
    device_memory: Size | None = _key("The least that the device must have.")

    @model_validator(mode="after")
    def _is_whole_above_one(self) -> Self:
        if any(n and n > 1 and n % 1 for n in (self.cpu, self.gpu, self.vulkan)):
            raise ValueError("an amount above 1 must be a whole number")
        if len(list(filter(None, (self.gpu, self.vulkan, self.edgetpu)))) > 1:
            raise ValueError("give only one of gpu, vulkan and edgetpu")
        return self


class StageTable(Table):
    """One `[[stages]]` table."""

    name: Name = Field(description="Letters, digits, - and _.")
    uses: String | None = _key(
        "A step: built in, added by a package, or a file such as ./my_step.py."
    )
    run: Command | None = _key("A command, split as a shell would. No shell is run.")
    options: dict[str, Scalar] = Field(
        {}, alias="with", description="The step's options, or values for the command's {name}."
    )
    needs: Several[String] | None = _key("Default: the stage before.")
    packages: Several[String] | None = _key(
        "Requirements. A name that is an axis takes the cell's value."
    )
    files: Several[String] | None = _key("What it may read. Default for run: the job's folder.")
    python: Text | None = _key("An interpreter of its own.")
    image: String | None = _key("A base such as compilers, an image of your own, or {axis}.")
    env: dict[Variable, Text] = _key("Variables to set.", {})
    pass_env: Several[Variable] = _key("The host's variables to pass.", [])
    network: bool = _key("Whether it may use the network.", False)
    resources: Resources = _key("What each attempt holds, and its limits.", Resources())
    timeout: Annotated[float, Field(gt=0, le=30 * 86400)] | None = _key("Seconds for each attempt.")
    fail_if_log: Regex | None = _key("A regular expression. Output that matches is a failure.")

    @model_validator(mode="after")
    def _is_a_step_or_a_command(self) -> Self:
        if (self.uses is None) == (self.run is None):
            raise ValueError('give either "uses" (a step) or "run" (a command)')
        return self


AxisEntry = Annotated[
    AxisTable, BeforeValidator(_table, json_schema_input_type=Text | list[Text] | AxisTable)
]


class IndexTable(Table):
    """One `[[indexes]]` table."""

    url: str = Field(description="A simple index, in JSON or HTML.")
    packages: Several[String] = _key("These come from this index alone, and nothing else does.", [])
    token_env: Variable = _key("The variable that holds a token, or USER:PASSWORD.", "")
    dates_from: str = _key("An index that lends its upload times.", "")


class JobTable(Table):
    """A whole job file."""

    name: Text | None = _key("Default: the file's stem.")
    as_of: Text | None = _key(
        'Resolve as of "release" (each environment\'s own time), "now" or a date.'
    )
    python: Text | None = _key("The interpreter, when Python is no axis.")
    indexes: list[IndexTable] = _key("Indexes that are asked before the default one.", [])
    channels: Several[String] = _key("conda's channels: names, URLs or folders.", [])
    axes: dict[str, AxisEntry] = _key(
        "Each name's values: a list, a range, latest:N, all, or a table.", {}
    )
    exclude: list[dict[str, Several[Text]]] = _key(
        "Cells that are not run, by the values or ranges of their axes.", []
    )
    expect: list[dict[str, Several[Text]]] = _key(
        "Known failures: axes as in exclude, a signature and a reason.", []
    )
    stages: Annotated[list[StageTable], Field(min_length=1)] = Field(
        description="Each is one command in one environment."
    )


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a job file, for editors."""
    schema = JobTable.model_json_schema()
    tables = {"JobTable": schema, **schema["$defs"]}
    for table in tables.values():
        del table["description"]  # The class's docstring.
        for entry in table["properties"].values():
            # TOML has no null, and an editor would offer it.
            if entry.get("default", "") is None:
                del entry["default"]
                entry["anyOf"].remove({"type": "null"})
    stage = tables["StageTable"]
    own_step = {"type": "string", "pattern": r"\.py$"}
    stage["properties"]["uses"]["anyOf"] = [{"enum": steps.names()}, own_step]
    stage["allOf"] = [_options_of(step) for step in steps.names()]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Job"}


def _options_of(step: str) -> dict[str, Any]:
    """The schema of a step's `with`. Any option may be text, since it may be an `{axis}`."""
    options = {
        name: {"type": sorted({TYPES[option.kind], "string"})}
        | ({"examples": list(option.choices)} if option.choices else {})
        | ({} if option.default is None else {"default": option.default})
        for name, option in steps.declaration(step).options.items()
    }
    return {
        "if": {"properties": {"uses": {"const": step}}, "required": ["uses"]},
        "then": {"properties": {"with": {"properties": options, "additionalProperties": False}}},
    }
