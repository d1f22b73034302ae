"""The command line's entry point: it gathers the commands, and turns a refusal into a sentence."""

import json
import sys
from collections.abc import Callable

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli import (
    chat,
    data,
    datasets,
    endpoints,
    exams,
    exports,
    hub,
    machines,
    ollama,
    projects,
    requests,
    rounds,
    serving,  # noqa: F401  (it adds to `projects`)
    session,
    train,
)
from webapp.cli.output import AfterOutput, safe

app = typer.Typer(
    help="Fine-tune small language models on borrowed machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: list[Callable[..., None]] = [
    *hub.COMMANDS,
    session.login,
    train.train,
    train.trial,
    projects.promote,
    projects.rollback,
    exports.export,
    exports.publish,
    ollama.ollama,
    chat.chat,
]
for command in COMMANDS:
    app.command()(command)
app.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(hub.manage)
for module in (data, datasets, endpoints, exams, machines, rounds, projects, requests):
    app.add_typer(module.app, name=module.__name__.rpartition(".")[2])


def main() -> None:
    try:
        app(prog_name="roundhouse")
    except Refusal as refusal:
        print(safe(str(refusal)), file=sys.stderr)
        if "--json" in sys.argv and not isinstance(refusal, AfterOutput):
            print(json.dumps({"error": str(refusal)}))
        sys.exit(1)
