import json
import os
import re
import subprocess
import tomllib

import jsonschema
import pytest
from typer.testing import CliRunner

from matrix import host
from matrix.cli.app import app
from matrix.config.load import load
from matrix.config.options import Options
from matrix.config.schema import json_schema
from matrix.errors import InputError
from tests.conftest import EXECUTABLE

STAGE = '[[stages]]\nname = "a"\n'


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    return jsonschema.Draft202012Validator(json_schema())


def test_the_starter_is_a_job_with_its_examples_too_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "INDEX_TOKEN", "token")
    job = tmp_path / "my jobs" / "mine.toml"
    assert CliRunner().invoke(app, ["init", str(job)]).exit_code == 0
    assert list(load(Options(job=str(job))).stages) == ["check"]

    schema = job.parent / job.read_text().split()[1]
    job.write_text(re.sub(r"(?m)^# (?=\[|\w+ += )", "", job.read_text()))
    jsonschema.validate(tomllib.loads(job.read_text()), json.loads(schema.read_text()))
    assert load(Options(job=str(job))).targets == ["check", "infer"]

    assert isinstance(CliRunner().invoke(app, ["init", str(job)]).exception, InputError)
    assert "\n[[indexes]]" in job.read_text()


def test_the_schema_accepts_every_shipped_job_and_the_short_forms(validator):
    short = f"python = 3.11\naxes.a.values = 1\n{STAGE}run = ['x', 1]\npackages = 'numpy'"
    for text in (short, *(path.read_text() for path in host.shipped("jobs").glob("*.toml"))):
        validator.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        STAGE + "run = 'x'\ntimeuot = 3",
        STAGE + "uses = 'kerass'",
        STAGE + "uses = 'tf2onnx'\nwith.opsett = 13",
        STAGE + "run = 'x'\nresources.gpu = 'one'",
        "axes.a.version = 'all'\n" + STAGE + "run = 'x'",
    ],
)
def test_the_schema_refuses_a_slip(validator, text):
    assert not validator.is_valid(tomllib.loads(text))


def test_bash_completes_commands_flags_and_jobs(tmp_path):
    (tmp_path / "today.toml").touch()
    script = """
    matrix --show-completion > completion.sh; . completion.sh
    try() {
        COMP_WORDS=(matrix "$@") COMP_CWORD=$#
        $(complete -p matrix | cut -d' ' -f5) matrix; echo "${COMPREPLY[@]}"
    }
    try bis; try run --extra; try run to
    """
    variables = os.environ | {"PATH": f"{EXECUTABLE.parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=variables, text=True)
    assert output.splitlines() == [
        "bisect",
        "--extra-index-url",
        "today.toml toolchain torch-onnx",
    ]


def test_the_command_tells_its_version():
    assert subprocess.check_output([EXECUTABLE, "--version"], text=True).split()[1][0].isdigit()
