"""The commands that run on the hub's own computer."""

import os
import sys
from typing import Annotated

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AsJson, note, show

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")]


def start_django() -> None:
    import fcntl

    import django

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    try:
        django.setup()
    except OSError as error:
        raise Refusal(f"The hub's folder cannot be used: {error}. Set ROUNDHOUSE_HOME to another.") from error
    from django.conf import settings
    from django.core.management import call_command

    with (settings.HOME / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # `serve` and `token` are often started together
        call_command("migrate", verbosity=0, skip_checks=True)


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Port = 8000,
    local_node: Annotated[
        bool, typer.Option("--local-node", help="Join this computer as a machine.")
    ] = False,
    tunnel: Annotated[bool, typer.Option("--tunnel", help="Get a public address from cloudflared.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the hub: pages, API, sockets and background work, in one process."""
    start_django()
    from webapp.server.serving import Serving
    from webapp.server.tunnel import find_program

    if tunnel:
        find_program()
    serving = Serving(host, port)

    def once_up() -> None:
        link = serving.setup_link()
        text = f"Roundhouse is running at {serving.url}"
        text += f"\nCreate the first account with this link, which works once:\n  {link}" if link else ""
        show({"url": serving.url, "setup_link": link}, as_json, text)
        if tunnel:
            serving.open_tunnel()
        if local_node:
            if link:
                note("This computer joins as a machine once an account exists.")
            serving.join_own_computer()

    serving.run(once_up)


def demo(
    port: Port = 8000,
    exit_after: Annotated[bool, typer.Option("--exit", help="Stop when the round ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a hub, join this computer, and train a small model on sample data."""
    os.environ.setdefault("ROUNDHOUSE_HOME", "~/.roundhouse/demo")
    start_django()
    from webapp.demo import run
    from webapp.server.serving import Serving

    serving = Serving("127.0.0.1", port)
    serving.run(lambda: run.demonstrate(serving, exit_after, as_json))


def token(
    user: str,
    staff: Annotated[bool, typer.Option("--staff", help="Make the user staff.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a new API token for a user, who is created if missing."""
    start_django()
    from webapp.accounts.models import ApiToken, User

    minted = ApiToken.mint(User.ensure(user, staff), "roundhouse token")
    show({"token": minted}, as_json, minted)


def manage(context: typer.Context) -> None:
    """Run one of Django's commands, as manage.py does."""
    from django.core.management import execute_from_command_line

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    execute_from_command_line([f"{sys.argv[0]} manage", *context.args])
