"""`roundhouse rounds`."""

import time
import tomllib
from typing import Annotated

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli import exports, output
from webapp.cli.exports import Kind
from webapp.cli.output import AfterOutput, AsJson, Follow, Id, Target, brief, progress_bar, safe, table
from webapp.cli.progress import POLL_SECONDS, UNFINISHED, conclude_round
from webapp.cli.projects import describe_verdict, gate_when_ready
from webapp.cli.session import everything, hub, patient

app = typer.Typer(help="Watch, stop, resume, compare and download rounds.", no_args_is_help=True)


@app.command("list")
def list_rounds(project: Annotated[str, typer.Argument()] = "", as_json: AsJson = False) -> None:
    """List rounds, newest first."""
    rounds = everything("rounds", project=project)
    rows = [
        [
            f"{r['id']} {r['name']}".strip(),
            r["project"],
            r["student"],
            r["state"],
            r["step"] and f"{r['step']}/{r['steps']}",
            units.number(r["loss"], ".4f"),
            units.score(r["score"], r["exam"]["unit"] if r["exam"] else "")
            + " agreement" * bool(r["score"] is not None and r["exam"].get("labelled_by")),
            r["exam"] and f"version {r['exam']['version']}",
            r["verdict_text"],
        ]
        for r in rounds
    ]
    headings = ["ID", "PROJECT", "STUDENT", "STATE", "STEP", "LOSS", "SCORE", "ON EXAM", "VERDICT"]
    output.show(rounds, as_json, table(headings, rows, "No rounds yet. `roundhouse train` starts one."))


@app.command()
def show(id: Id, follow: Follow = False, as_json: AsJson = False) -> None:
    """Show a round."""
    round = hub().call("GET", f"rounds/{id}")
    conclude_round(patient(hub()), round, follow, as_json)


@app.command()
def logs(id: Id, follow: Follow = False, as_json: AsJson = False) -> None:
    """Print a round's log."""
    lines, cursor = [], ""
    while True:
        going_on = follow and hub().call("GET", f"rounds/{id}")["state"] in UNFINISHED
        page = hub().call("GET", f"rounds/{id}/log", params={"after": cursor})
        patient(hub())
        cursor = page["cursor"]
        if as_json:
            lines += page["lines"]
        elif page["lines"]:
            print(safe("\n".join(line["text"] for line in page["lines"])), flush=True)
        if not page["more"]:
            if not going_on:
                break
            time.sleep(POLL_SECONDS)
    if as_json:
        output.show(lines, True, "")


@app.command()
def stop(id: Id, as_json: AsJson = False) -> None:
    """Finish the step, store a checkpoint and stop. The command returns when that has happened."""
    round = hub().call("POST", f"rounds/{id}/stop")
    with progress_bar() as update:
        while round["state"] in UNFINISHED:
            update(round["phase"], round["done"], round["total"])
            time.sleep(POLL_SECONDS)
            round = patient(hub()).call("GET", f"rounds/{id}")
    conclude_round(hub(), round, False, as_json)


@app.command()
def resume(
    id: Id,
    hours: Annotated[float | None, typer.Option(help="A new deadline, counted from now on.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="A new cap, on all that it has cost.")] = None,
    launch: Annotated[
        str,
        typer.Option(metavar="modal|kaggle[:GPU]", help="Launch a machine there for the rest of the round."),
    ] = "",
    allow_cpu: Annotated[bool, typer.Option("--allow-cpu", help="Let it run on a CPU.")] = False,
    anywhere: Annotated[bool, typer.Option("--anywhere", help="Let it run on any machine.")] = False,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Continue a stopped or failed round, or let one that waits go elsewhere."""
    widening = {"allow_cpu": allow_cpu, "anywhere": anywhere}
    limits = {"hours": hours, "max_cost": max_cost, "launch": launch}
    only_widens = any(widening.values()) and not any(limits.values())
    if only_widens and hub().call("GET", f"rounds/{id}")["state"] in UNFINISHED:
        round = hub().call("POST", f"rounds/{id}/widen", json=widening)
    else:
        round = hub().call("POST", f"rounds/{id}/resume", json=widening | limits)
    conclude_round(patient(hub()), round, follow, as_json)


@app.command()
def cancel(id: Id, as_json: AsJson = False) -> None:
    """End a round at once, for good."""
    conclude_round(hub(), hub().call("POST", f"rounds/{id}/cancel"), False, as_json)


@app.command()
def examine(id: Id, as_json: AsJson = False) -> None:
    """Have the partial adapter of a stopped round sit the exam. `show` then gives its score."""
    conclude_round(hub(), hub().call("POST", f"rounds/{id}/examine"), False, as_json)


@app.command()
def rm(id: Id, as_json: AsJson = False) -> None:
    """Remove a round that has ended, with its files."""
    hub().call("DELETE", f"rounds/{id}")
    output.show({"id": id, "removed": True}, as_json, f"Removed round {id}.")


@app.command()
def download(
    id: Id,
    kind: Annotated[
        Kind,
        typer.Option(case_sensitive=False, help="peft is a .tar.gz of a folder; gguf is the adapter alone."),
    ] = Kind.peft,
    quant: exports.QuantOption = None,
    target: Target = None,
    as_json: AsJson = False,
) -> None:
    """Download a round's adapter or an export, which is made first if need be."""
    if kind == Kind.card:
        saved = exports.save_card(id, target)
    else:
        made = {} if kind == Kind.peft else exports.require(id, kind, quant)
        saved = exports.save(id, kind, made.get("quant"), target)
    partial = " The adapter is partial: its round has not finished." if saved.get("partial") else ""
    output.show(saved, as_json, f"Saved {saved['path']} ({units.size(saved['size'])}).{partial}")


@app.command("name")
def name_round(
    id: Id,
    name: Annotated[str | None, typer.Argument(show_default=False)] = None,
    notes: Annotated[str | None, typer.Option(help="Replace the round's notes.", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Give a round a name or notes."""
    given = {field: value for field, value in (("name", name), ("notes", notes)) if value is not None}
    conclude_round(hub(), hub().call("PATCH", f"rounds/{id}", json=given), False, as_json)


@app.command()
def compare(ids: Annotated[list[int], typer.Argument(metavar="ID...")], as_json: AsJson = False) -> None:
    """Show rounds side by side: scores, time, cost, and the settings that differ."""
    found = hub().call("GET", "rounds/compare", params={"ids": ids})
    rounds = found["rounds"]
    guards = dict.fromkeys(name for each in rounds for name in each["guards"])
    rows = [
        *([name, *(each[name] for each in rounds)] for name in ("name", "state", "exam")),
        ["score", *(units.score(each["score"], each["unit"]) for each in rounds)],
        *([name, *(units.number(each["guards"].get(name), ".3f") for each in rounds)] for name in guards),
        *([name, *(each[name] for each in rounds)] for name in ("verdict", "steps")),
        ["time", *(units.duration(each["seconds"]) for each in rounds)],
        ["cost", *(units.money(each["cost"]) for each in rounds)],
        *([name, *(brief(each["settings"][name]) for each in rounds)] for name in found["differing"]),
    ]
    caution = "" if found["same_exam"] else "\nThey sat different exams, so their scores cannot be compared."
    output.show(found, as_json, table(["ROUND", *(str(each["id"]) for each in rounds)], rows) + caution)


@app.command()
def config(id: Id, as_json: AsJson = False) -> None:
    """Print all that made a round, as TOML. `train --config` repeats it."""
    text = hub().call("GET", f"rounds/{id}/config", timeout=600)["toml"]
    # As escapes, which TOML reads back, and which cannot drive a terminal.
    spelt = output.CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text.rstrip("\n"))
    output.show(tomllib.loads(text), as_json, spelt)


@app.command()
def answers(
    id: Id,
    doubtful: Annotated[bool, typer.Option("--doubtful", help="Only where the label may be wrong.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the rows of a round's sitting: prompt, references, answer, mark and confidence."""
    if not (sitting := hub().call("GET", f"rounds/{id}")["sitting"]):
        raise Refusal(f"Round {id} has sat no exam.")
    found = hub().call("GET", f"sittings/{sitting}/answers", params={"doubtful": doubtful})
    rows = [
        [
            row["line"],
            row["id"],
            units.number(row["mark"], ".2f"),
            *map(brief, (row["prompt"], "".join(row["references"][:1]), row["answer"])),
        ]
        for row in found
    ]
    output.show(
        found,
        as_json,
        table(["LINE", "ID", "MARK", "PROMPT", "REFERENCE", "ANSWER"], rows, "No row is like that."),
    )


@app.command()
def gate(id: Id, as_json: AsJson = False) -> None:
    """Exit with 0 only if the gate would pass the round now. It waits for any sitting that is missing."""
    output.show(verdict := gate_when_ready(id), as_json, describe_verdict(verdict))
    if not verdict["passed"]:
        raise AfterOutput(f"The gate refuses round {id}.")
