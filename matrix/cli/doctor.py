"""The commands that look after machines: `doctor`, `gc` and `images`."""

from typing import Annotated

import typer

from matrix.cli import cluster
from matrix.config.options import IndexUrl, JsonFlag
from matrix.errors import InfrastructureError, InputError

commands = typer.Typer()
images = typer.Typer(help="The base images of the containers.", no_args_is_help=True)
commands.add_typer(images, name="images")
commands.add_typer(cluster.commands, name="cluster")
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Each node of a cluster.")]


@commands.command()
def doctor(address: Address = None, index_url: IndexUrl = None, json: JsonFlag = False) -> None:
    """Say what this machine or a cluster can run, and what is missing. Exits 3 if one is broken.

    matrix doctor --address 10.0.0.5:6379
    """
    from functools import partial
    from json import dumps

    from matrix.envs.index_settings import IndexSettings, configured_indexes
    from matrix.executor.broadcast import on_each_node
    from matrix.executor.doctor import Health, examine
    from matrix.report import terminal
    from matrix.report.nodes import doctor_report

    indexes = IndexSettings(index_url or configured_indexes()[0] or IndexSettings.default)
    nodes, problems = on_each_node(address, partial(examine, indexes))
    if json:
        checks = [
            {"node": node, "name": check.name, "health": check.health, "detail": check.detail}
            for node in nodes
            for check in nodes[node]
        ]
        print(dumps({"checks": checks, "notes": problems}))
    else:
        terminal.show([*doctor_report(nodes), *problems])
    is_broken = any(check.health is Health.BROKEN for found in nodes.values() for check in found)
    raise typer.Exit(3 if problems or is_broken else 0)


@commands.command()
def gc(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="What may stay. Default: $MATRIX_CACHE_SIZE, or 20GB."),
    ] = None,
    address: Address = None,
) -> None:
    """Bring the cache under a size. What a run in progress has used stays.

    matrix gc --max-size 5GB
    """
    from functools import partial

    from matrix.cache import size_limit
    from matrix.cache.gc import collect
    from matrix.executor.broadcast import on_each_node
    from matrix.formatting import size_of
    from matrix.report import terminal
    from matrix.report.nodes import gc_report

    try:
        limit = size_limit.limit() if max_size is None else size_of(max_size)
    except ValueError:
        raise InputError(f'--max-size "{max_size}": write a size such as 20GB.') from None
    nodes, problems = on_each_node(address, partial(collect, limit))
    terminal.show(gc_report(nodes, limit))
    if problems:
        raise InfrastructureError("\n".join(problems))


@images.command()
def build(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Default: cpu, compilers, vulkan and cuda. Or edgetpu, libedgetpu."),
    ] = None,
) -> None:
    """Build base images now, rather than on first use.

    matrix images build cpu compilers
    """
    from matrix.cache.directory import Cache
    from matrix.errors import suggestion
    from matrix.sandbox.images import BASES, CORAL, is_ours, tag
    from matrix.sandbox.kinds import open_sandbox

    wanted = names or [name for name in BASES if name not in CORAL]
    for name in wanted:
        if not is_ours(name):
            raise InputError(f'there is no base image "{name}". {suggestion(name, BASES)}')
    with open_sandbox("docker", Cache.default().folder("runs"), print) as sandbox:
        for name in wanted:
            sandbox.provide(name)
            print(f"{name}: {tag(name)}", flush=True)
