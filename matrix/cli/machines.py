"""The commands that look after machines."""

from typing import Annotated

import typer

from matrix.errors import InputError

commands = typer.Typer()
images = typer.Typer(help="The base images of the containers.", no_args_is_help=True)
commands.add_typer(images, name="images")


@images.command()
def build(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="cpu, compilers, vulkan, cuda or edgetpu. Default: all but edgetpu."),
    ] = None,
) -> None:
    """Build base images now, rather than on first use.

    matrix images build cpu compilers
    """
    from matrix.cache.layout import Cache
    from matrix.errors import way_out
    from matrix.sandbox.choice import open_sandbox
    from matrix.sandbox.images import BASES, CORAL, is_ours, tag

    wanted = names or [name for name in BASES if name not in CORAL]
    for name in wanted:
        if not is_ours(name):
            raise InputError(f'there is no base image "{name}". {way_out(name, BASES)}')
    with open_sandbox("docker", Cache.default().folder("runs"), print) as sandbox:
        for name in wanted:
            sandbox.provide(name)
            print(f"{name}: {tag(name)}", flush=True)
