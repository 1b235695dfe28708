"""The JSON Schema of a job file, from which editors complete and check it."""

from pathlib import Path
from typing import Any

from matrix.spec import steps
from matrix.spec.schema import JobTable

MEANINGS = {
    "JobTable": {
        "name": "Default: the file's stem.",
        "as_of": 'Resolve as of "release" (each environment\'s own time), "now" or a date.',
        "python": "The interpreter, when Python is no axis.",
        "indexes": "Indexes that are asked before the default one.",
        "axes": "Each name's values: a list, a range, latest:N, all, or a table.",
        "exclude": "Cells that are not run, by the values or ranges of their axes.",
        "expect": "Known failures: axes as in exclude, a signature and a reason.",
        "stages": "Each is one command in one environment.",
    },
    "IndexTable": {
        "url": "A simple index, in JSON or HTML.",
        "packages": "These come from this index alone, and nothing else does.",
        "token_env": "The variable that holds a token, or USER:PASSWORD.",
        "dates_from": "An index that lends its upload times.",
    },
    "AxisTable": {
        "package": "Default: the axis's name.",
        "versions": "A list, a range, latest:N or all.",
        "values": "The values of a parameter.",
        "git": "A repository's URL or path.",
        "revisions": "A list of commits, or OLD..NEW.",
        "requirements": "Alternatives, in order.",
        "folders": "A folder for each value, which is put on PATH.",
        "images": "Container images.",
    },
    "StageTable": {
        "name": "Letters, digits, - and _.",
        "uses": "A built-in step.",
        "run": "A command, split as a shell would. No shell is run.",
        "with": "The step's options, or values for the command's {name}.",
        "needs": "Default: the stage before.",
        "packages": "Requirements. A name that is an axis takes the cell's value.",
        "files": "What it may read. Default for run: the job's folder.",
        "python": "An interpreter of its own.",
        "image": "A base such as compilers, an image of your own, or {axis}.",
        "env": "Variables to set.",
        "pass_env": "The host's variables to pass.",
        "network": "Whether it may use the network.",
        "resources": "What each attempt holds, and its limits.",
        "timeout": "Seconds for each attempt.",
        "fail_if_log": "A regular expression. Output that matches is a failure.",
    },
    "Resources": {
        "cpu": "Cores.",
        "gpu": "NVIDIA GPUs, or a share of one.",
        "vulkan": "Vulkan devices, or a share of one.",
        "edgetpu": "Edge TPUs.",
        "memory": "Such as 2GB.",
        "disk": "The most that it may write, such as 100GB.",
        "device": "Words of the device's model, such as A100, or {axis}.",
        "device_memory": "The least that the device must have.",
    },
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string"}


def json_schema() -> dict[str, Any]:
    schema = JobTable.model_json_schema()
    tables = {"JobTable": schema, **schema["$defs"]}
    for name, table in tables.items():
        for key, entry in table["properties"].items():
            entry["description"] = MEANINGS[name][key]
            # TOML has no null, and an editor would offer it.
            if entry.get("default", "") is None:
                del entry["default"]
                entry["anyOf"].remove({"type": "null"})
    stage = tables["StageTable"]
    stage["properties"]["uses"]["enum"] = steps.names()
    stage["allOf"] = [_options_of(step) for step in steps.names()]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Job"}


def _options_of(step: str) -> dict[str, Any]:
    """Any option may be text, since it may be an `{axis}`."""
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
