"""`roundhouse datasets`, and the upload that `train` and `trial` begin with."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli import exports
from webapp.cli.data import (
    AcceptSkipped,
    AnswerColumn,
    Encoding,
    GroupColumn,
    HeaderRow,
    InputColumn,
    PromptColumn,
    Sheet,
    chosen,
    print_remarks,
)
from webapp.cli.output import AfterOutput, AsJson, Follow, Id, Target, note, progress_bar, show, table
from webapp.cli.projects import path
from webapp.cli.session import everything, hub, patient
from webapp.cli.teaching import Choices, Instruction, Schema, Teacher, teaching

if TYPE_CHECKING:
    from nodeagent.client import Client

app = typer.Typer(
    help="List, label, edit, download and delete the datasets on the hub.", no_args_is_help=True
)
MaxCost = Annotated[float | None, typer.Option(help="Stop before it has cost more, at the teacher's prices.")]
REQUESTS = "requests"
ADVICE = {
    "unconfirmed": " Mend them, or add --accept-skipped to go on without them.",
    "unlabelled": " For an exam or a trial, run `roundhouse datasets label` on it first.",
}


def require_readable(sources: list[str]) -> None:
    for source in sources:
        if not source.startswith(("hf:", "dataset:")) and not (source == REQUESTS or Path(source).is_file()):
            raise Refusal(f"There is no file {source}.")


def bring(client: "Client", source: str, prompts: bool = False, **how: Any) -> int:
    """`source` is a file, hf:OWNER/NAME[:SPLIT], dataset:ID or `requests`. Returns the dataset's id once it
    is read. With `prompts`, its rows may wait for a teacher."""
    from rich.console import Console

    from nodeagent import transfers
    from training.readers import Report

    if source.startswith("dataset:") and source[8:].isdecimal():
        return int(source[8:])
    name = Path(source).name
    how["mapping"] = how["mapping"] | {"prompts": prompts}
    with progress_bar() as update:
        route = "datasets"
        if source == REQUESTS and how.get("project") and not Path(source).is_file():
            route = f"{path(how['project'])}/requests/dataset"
        elif source.startswith("hf:"):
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
    dataset = imported(client, client.call("POST", route, json=how), name)
    if dataset["report"]:
        report = Report(**dataset["report"])
        note(f"{name}: {report.kept:,} of {report.read:,} rows kept, as dataset:{dataset['id']}.")
        print_remarks(report, Console(stderr=True))
    if dataset["state"] not in ("ready", "unlabelled" * prompts):
        client.call("DELETE", f"datasets/{dataset['id']}")
        raise Refusal(f"{name}: {dataset['reason']}{ADVICE.get(dataset['state'], '')}")
    return dataset["id"]


def imported(client: "Client", dataset: dict[str, Any], name: str) -> dict[str, Any]:
    with progress_bar() as update:
        while dataset["state"] == "importing":
            update(f"Reading {name}", dataset["progress"], 1)
            time.sleep(0.2)
            dataset = client.call("GET", f"datasets/{dataset['id']}")
    return dataset


@app.command("list")
def list_datasets(as_json: AsJson = False) -> None:
    """List datasets. `--data dataset:ID` trains on one again."""
    datasets = everything("datasets")
    rows = [
        [
            d["id"],
            d["name"] + f", version {d['version']}" * (d["version"] > 1),
            d["state"],
            d["report"] and f"{d['report']['kept']:,}",
        ]
        for d in datasets
    ]
    show(datasets, as_json, table(["ID", "NAME", "STATE", "ROWS"], rows, "No datasets yet."))


@app.command()
def label(
    file: Annotated[
        str, typer.Argument(metavar="FILE|dataset:ID", help="Prompts, or hf:OWNER/NAME[:SPLIT].")
    ],
    teacher: Teacher,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    accept_skipped: AcceptSkipped = False,
    instruction: Instruction = None,
    choices: Choices = None,
    schema: Schema = None,
    max_cost: MaxCost = None,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Have a teacher answer prompts, which makes a new dataset. Run again, it resumes."""
    new = teaching(teacher, instruction, choices, schema) | {"max_cost": max_cost}
    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    require_readable([file])
    hub().call("GET", "me")  # a wrong address is refused at once; only then is the hub waited for
    prompts = bring(patient(hub()), file, True, mapping=mapping.model_dump(), accept_skipped=accept_skipped)
    conclude(hub().call("POST", f"datasets/{prompts}/label", json=new), follow, as_json)


@app.command()
def stop(id: Id, as_json: AsJson = False) -> None:
    """Stop a labelling. Its answers so far are kept."""
    conclude(hub().call("POST", f"datasets/{id}/stop"), False, as_json)


@app.command()
def resume(
    id: Id,
    max_cost: MaxCost = None,
    enough: Annotated[
        bool, typer.Option("--enough", help="Ask no more, and keep the answers so far.")
    ] = False,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Continue a labelling that has stopped or failed."""
    path, limits = ("confirm", None) if enough else ("resume", {"max_cost": max_cost})
    conclude(hub().call("POST", f"datasets/{id}/{path}", json=limits), follow, as_json)


def conclude(dataset: dict[str, Any], follow: bool, as_json: bool) -> None:
    with progress_bar() as update:
        while follow and dataset["state"] == "labelling":
            rows = dataset["labelling"]
            detail = f"{units.money(rows['cost'])} of about {units.money(rows['expected_cost'])}"
            description = dataset["reason"] or f"Labelling with {dataset['teacher']}"
            update(description, rows["done"], rows["total"], detail if rows["cost"] else "")
            time.sleep(0.5)
            dataset = patient(hub()).call("GET", f"datasets/{dataset['id']}")
    rows, report = dataset["labelling"], dataset["report"]
    facts: list[list[Any]] = [
        ["Dataset", f"dataset:{dataset['id']}  {hub().url}{dataset['url']}"],
        ["State", dataset["state"]],
        ["Reason", dataset["reason"]],
        ["Rows", f"{rows['done']:,} of {rows['total']:,} asked" if rows else f"{report['kept']:,} kept"],
        *(
            ["Left out", f"{bad['count']:,}: {bad['reason']}"]
            for bad in (report["left_out"] if report else [])
        ),
        ["Cost", dataset["cost"] is not None and units.money(dataset["cost"])],
    ]
    show(dataset, as_json, table([], [fact for fact in facts if fact[1]]))
    if follow and dataset["state"] != "ready":
        advice = f"`roundhouse datasets resume {dataset['id']}` goes on from there."
        raise AfterOutput(f"The labelling did not finish: it is {dataset['state']}. {advice}")


@app.command()
def download(
    id: Id,
    target: Target = None,
    lines: Annotated[
        bool, typer.Option("--lines", help="Give each row's line in the uploaded file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save a dataset's rows as JSON lines, as `data convert` prints them."""
    saved = exports.save_rows(f"datasets/{id}/download", target, f"dataset-{id}.jsonl", lines=lines)
    show(saved, as_json, f"Saved {saved['path']} ({units.size(saved['size'])}).")


@app.command()
def edit(
    id: Id,
    fixes: Annotated[
        str, typer.Option(metavar="FILE|dataset:ID", help="Rows to put in.", show_default=False)
    ],
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    accept_skipped: AcceptSkipped = False,
    as_json: AsJson = False,
) -> None:
    """Make a new version, in which fixes replace the rows with their id, or else their prompt."""
    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    require_readable([fixes])
    usual = hub().call("GET", f"datasets/{id}")["mapping"]
    own = bring(
        patient(hub()), fixes, mapping=mapping.model_dump(), accept_skipped=accept_skipped, usual=usual
    )
    new = imported(hub(), hub().once("POST", f"datasets/{id}/edit", json={"fixes": own}), "the new version")
    if new["state"] != "ready":
        with suppress(Refusal):  # only its owner can
            hub().call("DELETE", f"datasets/{new['id']}")
        raise Refusal(new["reason"])
    show(
        new, as_json, " ".join([f"Version {new['version']} is dataset:{new['id']}.", *new["report"]["notes"]])
    )


@app.command()
def rm(id: Annotated[int, typer.Argument(min=1)], as_json: AsJson = False) -> None:
    """Delete a dataset that no round or trial uses."""
    hub().call("DELETE", f"datasets/{id}")
    show({"id": id, "removed": True}, as_json, f"Deleted dataset {id}.")
