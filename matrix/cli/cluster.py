"""The commands that make a cluster of machines."""

from typing import Annotated

import typer

from matrix.config.options import JsonFlag
from matrix.errors import InputError

commands = typer.Typer(help="Join machines into a cluster, for --address.", no_args_is_help=True)


@commands.command()
def start(
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster.")] = False,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join one.")] = None,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The head's; 0 for any.")
    ] = 6379,
    node_ip_address: Annotated[
        str | None, typer.Option(metavar="IP", help="By which the others reach this machine.")
    ] = None,
) -> None:
    """Make this machine a node. Anyone who has the cluster's token can run code on it.

    matrix cluster start --head

    matrix cluster start --address 10.0.0.5:6379
    """
    from matrix import host
    from matrix.cache.directory import Cache
    from matrix.executor import cluster_service, ray_process

    if head == bool(address):
        raise InputError("give --head to start a cluster, or --address HOST:PORT to join one.")
    if address:
        print(f"Joined {cluster_service.join(Cache.default(), address, node_ip_address).address}.")
        return
    started = cluster_service.start_head(Cache.default(), node_ip_address, port)
    token = "RAY_AUTH_TOKEN" if host.VARIABLES.get("RAY_AUTH_TOKEN") else ray_process.token_file()
    print(f"The head is at {started.address}. Give every machine this one's {token}, then:")
    print(f"  matrix cluster start --address {started.address}")
    print(f"  matrix run JOB --address {started.address}")


@commands.command()
def status(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: this machine's cluster.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List a cluster's nodes. `matrix doctor --address` says what each can run.

    matrix cluster status
    """
    from json import dumps

    from matrix.cache.directory import Cache
    from matrix.executor import cluster_service
    from matrix.executor.ray_head import RayHead
    from matrix.report import terminal
    from matrix.report.nodes import cluster_report, node_rows

    address = address or next((n.address for n in cluster_service.running(Cache.default())), None)
    if not address:
        raise InputError("this machine is not in a cluster. Give --address, or start one.")
    nodes = node_rows(RayHead.reach(address).ray_nodes())
    if json:
        print(dumps({"address": address, "nodes": nodes}))
    else:
        terminal.show(cluster_report(address, nodes))


@commands.command()
def stop() -> None:
    """Stop the nodes that `matrix cluster start` started here, and no other Ray.

    matrix cluster stop
    """
    from matrix.cache.directory import Cache
    from matrix.executor import cluster_service

    stopped = [f"Stopped a node of {n.address}." for n in cluster_service.stop(Cache.default())]
    print("\n".join(stopped) or "No node that matrix started is running here.")
