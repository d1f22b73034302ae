"""The commands that run on the hub's own computer."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AfterOutput, AsJson, note, show

if TYPE_CHECKING:
    from webapp.server.serving import Serving

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")]


def start_django() -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured

    # Starting makes a million objects that stay, and a busy hub has a thousand tasks that wait. By default
    # the collector would visit them all again and again.
    gc.set_threshold(50_000)
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    try:
        django.setup()
    except OSError as error:
        raise Refusal(f"The hub's folder cannot be used: {error}. Set ROUNDHOUSE_HOME to another.") from error
    except ImproperlyConfigured as error:
        raise Refusal(str(error)) from error
    from machines.files.storage import backend
    from webapp.server import database

    backend().require_reachable()
    database.migrate()


def start_scaled() -> None:
    """For one of several processes, which must all find the same broker and the same secret key."""
    if not os.environ.get("REDIS_URL"):
        raise Refusal("A hub of several processes needs REDIS_URL. For one process, use `roundhouse serve`.")
    if os.environ.get("ROUNDHOUSE_S3_BUCKET") and not os.environ.get("ROUNDHOUSE_SECRET_KEY"):
        raise Refusal("With files on S3 the processes share no folder, so each needs ROUNDHOUSE_SECRET_KEY.")
    start_django()


def serve(
    host: Host = "127.0.0.1",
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
        link = announce(serving, as_json)
        if tunnel:
            serving.open_tunnel()
        if local_node:
            if link:
                note("This computer joins as a machine once an account exists.")
            serving.join_own_computer()

    serving.run(once_up)


def announce(serving: "Serving", as_json: bool) -> str | None:
    link = serving.setup_link()
    text = f"Roundhouse is running at {serving.url}"
    text += f"\nCreate the first account with this link, which works once:\n  {link}" if link else ""
    show({"url": serving.url, "setup_link": link}, as_json, text)
    return link


def web(host: Host = "127.0.0.1", port: Port = 8000, as_json: AsJson = False) -> None:
    """Run one of a scaled hub's web processes: pages, API and sockets."""
    start_scaled()
    from webapp.server.serving import Serving

    serving = Serving(host, port, background=False)

    def once_up() -> None:
        announce(serving, as_json)

    serving.run(once_up)


def worker(
    threads: Annotated[int, typer.Option(min=1, max=64, help="Chores at a time.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Run one of a scaled hub's workers: imports, uploads, placement and the sweep."""
    start_scaled()
    from webapp.server import background

    show({"threads": threads}, as_json, f"A worker is running, with {threads} threads.")
    background.run_alone(background.worker(threads))


def beat(as_json: AsJson = False) -> None:
    """Run a scaled hub's clock, which asks the workers for periodic work."""
    start_scaled()
    from webapp.server import background

    show({}, as_json, "Beat is running.")
    background.run_alone(background.beat())


def backup(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="A tar file; compressed if it ends in .gz.")],
    as_json: AsJson = False,
) -> None:
    """Write the hub's database, files and secret key into one file. The hub may be running."""
    start_django()
    from webapp.operations.backup import write

    done = write(file)
    text = f"{file} holds the database, the secret key and {done.files:,} files ({units.size(done.bytes)})."
    show(done.model_dump(), as_json, text)
    if done.missing:
        raise AfterOutput(
            f"It lacks {len(done.missing):,} files that storage has lost, such as {done.missing[0]}."
        )


def restore(
    file: Annotated[Path, typer.Argument(help="From `roundhouse backup`.")], as_json: AsJson = False
) -> None:
    """Fill an empty hub, embedded or scaled, from a backup."""
    start_django()
    from webapp.operations.restore import read
    from webapp.server.database import hold_home

    with hold_home():
        done = read(file)
    show(
        done.model_dump(),
        as_json,
        f"Restored the database and {done.files:,} files ({units.size(done.bytes)}).",
    )
    if lost := done.missing + done.damaged:
        raise AfterOutput(f"{len(lost):,} files were missing or damaged in the backup, such as {lost[0]}.")


def demo(
    port: Port = 8000,
    exit_after: Annotated[bool, typer.Option("--exit", help="Stop when it has ended.")] = False,
    loop: Annotated[
        bool, typer.Option("--loop", help="Have the small model take over from a stand-in teacher.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start a hub, join this computer, and train a small model on sample data."""
    os.environ.setdefault("ROUNDHOUSE_HOME", "~/.roundhouse/demo")
    for name in ("DATABASE_URL", "REDIS_URL", "ROUNDHOUSE_S3_BUCKET"):  # it makes a staff account
        os.environ.pop(name, None)
    start_django()
    from webapp.demo import run
    from webapp.server.serving import Serving

    serving = Serving("127.0.0.1", port)
    serving.run(lambda: run.demonstrate(serving, exit_after, as_json, loop))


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


COMMANDS: list[Callable[..., None]] = [demo, serve, token, backup, restore, web, worker, beat]
