"""The command that starts a job of one's own."""

import json
import shlex
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from matrix.errors import InputError

STARTER = Path(__file__).parents[1] / "config" / "starter.toml"
SCHEMA = "matrix.schema.json"

commands = typer.Typer()


@commands.command()
def init(
    job: Annotated[Path, typer.Argument(help="The file to write.")] = Path("job.toml"),
    schema: Annotated[
        bool, typer.Option("--schema", help="Only print the JSON Schema of job files.")
    ] = False,
) -> None:
    """Write a commented starter job, and beside it a JSON Schema for your editor.

    Beside a pyproject.toml, the job runs that project's tests across its dependencies.

    matrix init jobs/mine.toml
    """
    from matrix.config.project_job import project_job
    from matrix.config.requirements import Project
    from matrix.config.schema import json_schema

    document = json.dumps(json_schema(), indent=1)
    if schema:
        print(document)
        return
    if job.exists():
        raise InputError(f"{job} is there already. Give another name, such as mine.toml.")
    word = shlex.quote(str(job))
    name = " ".join(word.split())
    starter = project_job(Project.at(job.parent), name)
    starter = starter or Template(STARTER.read_text()).substitute(job=name)
    try:
        job.parent.mkdir(parents=True, exist_ok=True)
        job.with_name(SCHEMA).write_text(f"{document}\n")
        job.write_text(f"#:schema ./{SCHEMA}\n{starter}")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Give another path.") from None
    print(f"Wrote {job} and {job.with_name(SCHEMA)}. Next: matrix run {word}")
