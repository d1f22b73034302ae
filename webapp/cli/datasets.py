"""`roundhouse datasets`, and the upload that `train` and `trial` begin with."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AsJson, note, progress_bar, show, table
from webapp.cli.session import everything, hub

if TYPE_CHECKING:
    from nodeagent.client import Client

app = typer.Typer(help="List and delete the datasets on the hub.", no_args_is_help=True)
ADVICE = {"unconfirmed": " Mend them, or add --accept-skipped to go on without them."}


def require_readable(sources: list[str]) -> None:
    for source in sources:
        if not source.startswith(("hf:", "dataset:")) and not Path(source).is_file():
            raise Refusal(f"There is no file {source}.")


def bring(client: "Client", source: str, **how: Any) -> int:
    """`source` is a file, hf:OWNER/NAME[:SPLIT] or dataset:ID. Returns the dataset's id once it is ready."""
    from rich.console import Console

    from nodeagent import transfers
    from training.readers import Report
    from webapp.cli.data import print_remarks

    if source.startswith("dataset:") and source[8:].isdecimal():
        return int(source[8:])
    name = Path(source).name
    with progress_bar() as update:
        if source.startswith("hf:"):
            how["remote"] = name = source
        else:
            try:
                file = Path(source).open("rb")  # noqa: SIM115
            except OSError as error:
                raise Refusal(f"Cannot read {source}: {error.strerror}.") from error
            with file:
                how["upload"] = transfers.upload(
                    client, file, name, lambda *n: update(f"Uploading {name}", *n)
                )[0]
        dataset = client.call("POST", "datasets", json=how)
        while dataset["state"] == "importing":
            update(f"Reading {name}", dataset["progress"], 1)
            time.sleep(0.2)
            dataset = client.call("GET", f"datasets/{dataset['id']}")
    if dataset["report"]:
        report = Report(**dataset["report"])
        note(f"{name}: {report.kept:,} of {report.read:,} rows kept, as dataset:{dataset['id']}.")
        print_remarks(report, Console(stderr=True))
    if dataset["state"] != "ready":
        client.call("DELETE", f"datasets/{dataset['id']}")
        raise Refusal(f"{name}: {dataset['reason']}{ADVICE.get(dataset['state'], '')}")
    return dataset["id"]


@app.command("list")
def list_datasets(as_json: AsJson = False) -> None:
    """List datasets. `--data dataset:ID` trains on one again."""
    datasets = everything("datasets")
    rows = [[d["id"], d["name"], d["state"], d["report"] and f"{d['report']['kept']:,}"] for d in datasets]
    show(datasets, as_json, table(["ID", "NAME", "STATE", "ROWS"], rows, "No datasets yet."))


@app.command()
def rm(id: Annotated[int, typer.Argument(min=1)], as_json: AsJson = False) -> None:
    """Delete a dataset that no round or trial uses."""
    hub().call("DELETE", f"datasets/{id}")
    show({"id": id, "removed": True}, as_json, f"Deleted dataset {id}.")
