"""`surface.txt` lists what programs may rely on. Lines are added to it, and never changed."""

import inspect
from dataclasses import fields
from pathlib import Path

from typer.main import get_command

import matrix
from matrix.cli.app import app
from matrix.config import steps
from matrix.config.schema import JobTable
from matrix.db.database import open_database
from matrix.failures.status import Status
from matrix.records import Difference, FindingKind, MetricChange, Origin
from matrix.report.documents import summary_document
from matrix.runner.estimate import Estimate
from matrix.steps import _own
from tests.db.planted import demo


def python():
    for name in matrix.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(matrix, name)):
            for at, parameter in enumerate(inspect.signature(function).parameters.values()):
                place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else at
                yield f"python {name} {place} {parameter.replace(annotation=parameter.empty)}"


def own_steps():
    yield from (f"python matrix_step {name}" for name in _own.__all__)
    for kind in (_own.Step, _own.Option, _own.Package):
        public = kind._fields[:2] if kind is _own.Step else kind._fields
        yield from (f"python matrix_step {kind.__name__} {at} {n}" for at, n in enumerate(public))
    yield from (f"python Run {field.name}" for field in fields(matrix.Run))


def commands(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {inner}")


def jobs():
    schema = JobTable.model_json_schema()
    for table, about in {"JobTable": schema, **schema["$defs"]}.items():
        yield from (f"key {table} {key}" for key in about.get("properties", ()))
    for path in steps.FOLDER.glob("[a-z]*.py"):
        name = path.stem.replace("_", "-")
        yield f"step {name}"
        yield from (f"step {name} {option}" for option in steps.declaration(name).options)


def results(path):
    with open_database(path) as db:
        for view in ("results", "findings", "metrics", "packages"):
            yield from (f"view {view} {column}" for column in db.columns(view))
        document = summary_document(db, 1, 0, 0)
    yield from (f"json {field}" for field in document)
    for kind in ("cells", "findings"):
        yield from (f"json {kind} {field}" for field in document[kind][0])
    for name, kind in (("cause", Difference), ("metric", MetricChange), ("estimate", Estimate)):
        yield from (f"json {name} {field.name}" for field in fields(kind))
    for name, kind in (("status", Status), ("origin", Origin), ("kind", FindingKind)):
        yield from (f"value {name} {value}" for value in kind)
    for frame in ("results", "findings", "attempts"):
        yield from (f"frame {frame} {column}" for column in getattr(matrix, frame)(path, job=""))


def surface(folder):
    lines = (*python(), *own_steps(), *commands(get_command(app), "matrix"), *jobs())
    return {*lines, *results(demo(folder / "demo.db"))}


def test_the_public_surface_loses_nothing_and_grows_only_on_purpose(tmp_path):
    promised = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    present = surface(tmp_path)
    assert not promised - present, "a promise is broken"
    assert not present - promised, "if these are to be public for good, add them to surface.txt"
