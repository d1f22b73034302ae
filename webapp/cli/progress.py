"""Watches a round or a trial to its end, and describes one."""

import time
from typing import TYPE_CHECKING, Any

from nodeagent.protocol import units
from webapp.cli.output import AfterOutput, note, progress_bar, show, table

if TYPE_CHECKING:
    from nodeagent.client import Client

Document = dict[str, Any]
UNFINISHED = ("queued", "running")
POLL_SECONDS = 1


def follow_round(client: "Client", round: Document, cursor: str = "") -> Document:
    path, waiting = f"rounds/{round['id']}", None
    with progress_bar() as update:
        while True:
            round = client.call("GET", path)  # before the log, so that the last lines are not missed
            more = True
            while more:
                page = client.call("GET", f"{path}/log", params={"after": cursor})
                cursor, more = page["cursor"], page["more"]
                for line in page["lines"]:
                    note(line["text"])
            if round["state"] not in UNFINISHED:
                return round
            if round["cause"] == "no_machine" and round["reason"] != waiting:
                waiting = round["reason"]
                note(f"{waiting} `roundhouse machines join` prints the line that adds one.")
            left = f", {units.duration(round['seconds_left'])} left" if round["seconds_left"] else ""
            detail = (
                f"loss {units.number(round['loss'], '.4f')}{left}"
                if round["unit"] == "steps" and round["step"]
                else ""
            )
            update(round["phase"], round["done"], round["total"], detail)
            time.sleep(POLL_SECONDS)


def describe_round(round: Document, url: str) -> str:
    exam = round["exam"] or {}
    unit, began = exam.get("unit", ""), round.get("parent_score")
    rows: list[list[Any]] = [
        ["Round", f"{round['id']} of {round['project']}  {url}{round['url']}"],
        [
            "Student",
            f"{round['student']} {(round['revision'] or '')[:12]}{', trained outside' * round['outside']}",
        ],
        [
            "State",
            round["state"]
            if round["phase"].lower() == round["state"]
            else f"{round['state']}: {round['phase']}",
        ],
        ["Name", round["name"]],
        ["Objective", round["objective"] != "sft" and round["objective"]],
        ["Started by", round["started_by"]],
        ["Reason", round["reason"]],
        ["Step", round["step"] and f"{round['step']:,} of {round['steps']:,}"],
        ["Loss", round["loss"] is not None and f"{round['loss']:.4f}"],
        ["Checkpoint", round["checkpoint_step"] and f"step {round['checkpoint_step']:,}"],
        ["Peak memory", round["peak_memory_mib"] and units.mib(round["peak_memory_mib"])],
        ["Cost", round["cost"] is not None and describe_cost(round)],
        ["Machines", ", ".join(attempt["machine"] for attempt in round["attempts"])],
        [
            "Adapter",
            round["adapter"] and f"from step {round['adapter_step']:,}{', partial' * round['partial']}",
        ],
        ["Exam", round["exam"] and f"version {round['exam']['version']}"],
        ["References", exam.get("labelled_by") and f"from {exam['labelled_by']}"],
        ["Judge", exam.get("judge") and f"{exam['judge']}. {exam['judge_agreement']['sentence']}"],
        [
            "Agreement" if exam.get("labelled_by") else "Score",
            round["sitting"] and units.score(round["score"], unit),
        ],
        ["Records", describe_records(round)],
        [
            "To beat",
            round["baseline"] and f"{units.score(round['baseline_score'], unit)}, of {round['rival']}",
        ],
        ["Began at", began is not None and f"{units.score(began, unit)}, of round {round['parent']}"],
        *(["Also sat", describe_guard(each)] for each in round["guards"]),
        ["Length", exam.get("scorer") == "preference" and round["verdict"] and describe_length(round)],
        [
            "Skipped",
            round["sampled_groups"] and f"{round['skipped_groups']:,} of {round['sampled_groups']:,} groups",
        ],
        ["Verdict", round["verdict_text"]],
        *describe_standing(round.get("teacher"), round.get("standing")),
        ["Declined", round["declined"] and f"by {round['declined']['by']}. {round['declined']['reason']}"],
        ["Note", round["no_gguf_reason"]],
        ["Notes", round["notes"]],
    ]
    return table([], [row for row in rows if row[1]]) + describe_search(round.get("search"))


def describe_guard(sat: Document) -> str:
    exam = sat["exam"]
    mine, theirs = (units.score(sat[name], exam["unit"]) for name in ("score", "baseline_score"))
    name = f"guard {exam['guard']}" if exam["guard"] else f"exam {exam['version']}"
    return f"{name}: {mine} against {theirs}"


def describe_length(round: Document) -> str:
    return f"answers of {round['answer_bytes']:,.0f} bytes, against {round['baseline_answer_bytes']:,.0f}"


def describe_records(round: Document) -> str:
    if not round.get("fields"):
        return ""
    worst = ", ".join(f"{each['name']} {units.percent(each['score'])}" for each in round["fields"][:8])
    return f"{units.percent(round['whole_records'])} wholly right. Fields, from the worst: {worst}"


def describe_standing(teacher: str | None, standing: Document | None) -> list[list[Any]]:
    if not (standing and standing["verdict"]):
        return [["Teacher", teacher]]
    own, theirs = (
        f"cost {units.money(standing[f'{side}cost'])} and take {units.duration(standing[f'{side}seconds'])}"
        for side in ("", "teacher_")
    )
    return [
        ["Teacher", f"{teacher}. {standing['sentence']}"],
        ["1,000 requests", f"{own} on the adapter; {theirs} on the teacher"],
    ]


def describe_search(search: Document | None) -> str:
    if not (search and search["recipes"]):
        return ""
    rows = [
        [
            f"{each['lr']:.1e}{' (own)' * (each['lr'] == search['rates'][0])}",
            each["state"],
            each["step"],
            units.number(each["validation_loss"], ".4f"),
            ", ".join(each["machines"]),
        ]
        for each in search["recipes"]
    ]
    headings = ["RATE", "STATE", "STEP", "VALIDATION LOSS", "MACHINES"]
    return f"\n\n{table(headings, rows)}\n{search['reason'] or ''}".rstrip()


def describe_cost(round: Document) -> str:
    ahead = f", heading for {units.money(round['expected_cost'])}" if round["expected_cost"] else ""
    return units.money(round["cost"]) + ahead


def conclude_round(client: "Client", round: Document, follow: bool, as_json: bool) -> None:
    round = follow_round(client, round) if follow else round
    show(round, as_json, describe_round(round, client.url))
    if follow and round["state"] != "done":
        raise AfterOutput(f"Round {round['id']} did not end done: it is {round['state']}.")


def follow_trial(client: "Client", trial: Document) -> Document:
    with progress_bar() as update:
        while trial["state"] in UNFINISHED:
            entries = trial["entries"]
            ended = sum(entry["state"] not in UNFINISHED for entry in entries)
            busy = any(entry["state"] == "running" for entry in entries)
            waiting = next(
                (entry["reason"] for entry in entries if entry["state"] == "queued" and not busy), ""
            )
            update(waiting or f"{ended} of {len(entries)} students have finished", ended, len(entries))
            time.sleep(POLL_SECONDS)
            trial = client.call("GET", f"trials/{trial['id']}")
    return trial


def describe_trial(trial: Document, url: str) -> str:
    unit, rows, problems = trial["exam"]["unit"] if trial["exam"] else "", [], [trial["reason"]]
    for entry in trial["entries"]:
        sitting = entry["sitting"] or {}
        figures = sitting.get("figures") or {}
        name = entry["student"] + (f" + round {entry['adapter_of']}" if entry["adapter_of"] else "")
        rows.append(
            [
                name + " (present)" * entry["present"],
                entry["state"],
                units.score(entry["score"], unit),
                (figures and f"{units.score(figures['low'], unit)} to {units.score(figures['high'], unit)}")
                or None,
                units.number(figures.get("bits_per_byte"), ".3f"),
                units.score(entry["trained_score"], unit),
                units.number(entry["trained_bits_per_byte"], ".3f"),
                units.count(entry["parameters"]),
                units.number(sitting.get("rows_per_second"), ".1f"),
                units.mib(sitting.get("peak_memory_mib")),
            ]
        )
        problems.append(f"{name}: {entry['reason']}" if entry["state"] == "failed" else "")
    headings = [
        "STUDENT",
        "STATE",
        "AGREEMENT" if trial["exam"] and trial["exam"].get("labelled_by") else "SCORE",
        "95% INTERVAL",
        "BITS/BYTE",
        "TRAINED",
        "ITS BITS/BYTE",
        "SIZE",
        "ROWS/S",
        "PEAK MEMORY",
    ]
    title = f"Trial {trial['id']} of {trial['project']} is {trial['state']}  {url}{trial['url']}"
    return "\n".join(filter(None, [title, table(headings, rows), trial["outcome"], *problems]))
