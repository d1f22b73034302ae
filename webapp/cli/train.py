"""`roundhouse train` and `roundhouse trial`."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli import datasets
from webapp.cli.data import (
    AcceptSkipped,
    AnswerColumn,
    Encoding,
    GroupColumn,
    HeaderRow,
    InputColumn,
    PromptColumn,
    Sheet,
    SystemFile,
    chosen,
    read_system,
    read_text,
)
from webapp.cli.output import AfterOutput, AsJson, Follow, note, show
from webapp.cli.progress import conclude_round, describe_trial, follow_trial
from webapp.cli.session import hub, patient
from webapp.cli.teaching import (
    Choices,
    Instruction,
    Judge,
    Rubric,
    Schema,
    Teacher,
    judging,
    student_name,
    teaching,
)

if TYPE_CHECKING:
    from training.readers import Mapping

Data = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE...", help="Files, hf:OWNER/NAME[:SPLIT], dataset:ID, or requests."),
]
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]  # the files after the first
ExamFile = Annotated[str, typer.Option("--exam", metavar="FILE", help="Rows that become the project's exam.")]
ExamRows = Annotated[int | None, typer.Option(help="The exam's size; a conversation counts as one.")]
Scorer = Annotated[
    str, typer.Option(help="exact, json, tool_call, number, chrf, bits or judge. Picked from the data.")
]


def option(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


def bring_material(
    project: str,
    data: Data,
    more_data: MoreData,
    exam: str,
    mapping: "Mapping",
    accept_skipped: bool,
    prompts: bool = False,
    remembered: bool = True,
    read_as: dict[str, dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Uploads the data and the exam, and returns the fields that name them. With `remembered`, the project's
    usual columns serve where none are chosen. `read_as` has the mappings of a config, by the files' names."""
    if exam == datasets.REQUESTS and not Path(exam).is_file():
        raise Refusal("An exam of requests is drawn from those that came at random, so leave --exam out.")
    if more_data and not data:
        raise Refusal("Files to train on come after --data.")
    sources = [*(data or []), *(more_data or [])]
    datasets.require_readable([*sources, *filter(None, [exam])])
    hub().call("GET", "me")  # a wrong address is refused at once; only then is the hub waited for

    def bring(source: str, prompts: bool = False) -> int:
        how: dict[str, Any] = {
            "accept_skipped": accept_skipped,
            "project": project,
            "usual": None if remembered else {},
        }
        how["mapping"] = (read_as or {}).get(Path(source).name, {}) | mapping.model_dump(
            exclude_defaults=True
        )
        if read_as:  # the file may have been renamed
            how["usual"] = next(filter(None, read_as.values()), {})
        return datasets.bring(patient(hub()), source, prompts, **how)

    return {
        "project": project,
        "datasets": [bring(each, prompts) for each in sources],
        "exam": bring(exam) if exam else None,
    }


def start(what: str, new: dict[str, Any]) -> dict[str, Any]:
    started = hub().call("POST", what, json=new)
    if version := started["replaces_exam"]:
        exam = f"version {version} of the exam of {started['project']}"
        note(f"This replaces {exam}. Scores on the two cannot be compared.")
    return started


def system_prompt(file: Path | None, none: bool) -> str | None:
    return read_system(file) if file else "" if none else None


def train(
    project: str,
    more_data: MoreData = None,
    data: Data = None,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    accept_skipped: AcceptSkipped = False,
    system_file: SystemFile = None,
    no_system: Annotated[bool, typer.Option("--no-system", help="Drop the project's system prompt.")] = False,
    exam: ExamFile = "",
    no_exam: Annotated[
        bool, typer.Option("--no-exam", help="Take no rows for an exam, and sit none.")
    ] = False,
    exam_rows: ExamRows = None,
    scorer: Scorer = "",
    judge: Judge = "",
    rubric: Rubric = None,
    teacher: Teacher = "",
    instruction: Instruction = None,
    choices: Choices = None,
    schema: Schema = None,
    margin: Annotated[
        float | None, option("How far below the teacher is good enough. Default: 0.05.")
    ] = None,
    student: Annotated[str, option("A Hugging Face model, or a folder on the machine.")] = "",
    revision: Annotated[str, option("The student's branch, tag or commit.")] = "",
    parent: Annotated[str, typer.Option("--from", metavar="ROUND|live", help="Continue that adapter.")] = "",
    machine: Annotated[str, option("Run only on this machine.")] = "",
    gpu_memory: Annotated[int | None, option("Wait for a GPU with so many MiB free.")] = None,
    allow_cpu: Annotated[
        bool, typer.Option("--allow-cpu", help="Continue on a CPU if its GPU is lost.")
    ] = False,
    gpus: Annotated[int | None, option("Train on so many GPUs of one machine. Default: 1.")] = None,
    launch: Annotated[str, typer.Option(metavar="modal|kaggle[:GPU]", help="Start a machine there.")] = "",
    method: Annotated[str | None, option("lora, qlora, full or scratch. Default: lora.")] = None,
    objective: Annotated[
        str | None, option("sft, dpo, kto or reward. Default: chosen from the data.")
    ] = None,
    beta: Annotated[
        float | None, option("How close dpo and kto stay to where they start. Default: 0.1.")
    ] = None,
    samples: Annotated[
        int | None, option("Answers sampled for each prompt, for a reward. Default: 8.")
    ] = None,
    precision: Annotated[str | None, option("bf16, fp16 or fp32. Default: what suits the device.")] = None,
    thinking: Annotated[
        bool | None,
        option("Train on the rows' reasoning, and answer with it. Default: off, or as in --from."),
    ] = None,
    epochs: Annotated[
        float | None,
        option("Passes over the data. Default: until validation stops improving, or 1 to 3 if not sft."),
    ] = None,
    max_steps: Annotated[int | None, option("Optimiser steps.")] = None,
    batch_size: Annotated[
        int | None, option("Examples for each step. Default: 16, or 8 for a reward.")
    ] = None,
    lr: Annotated[
        float | None, option("The peak learning rate. Default: set by the student, the objective and --from.")
    ] = None,
    search: Annotated[
        int | None,
        typer.Option(metavar="N", help="Try N rates around --lr, from 2 to 16, and finish with the best."),
    ] = None,
    rank: Annotated[int | None, option("The LoRA rank. Default: 16.")] = None,
    max_length: Annotated[int | None, option("Tokens in a row. Default: 2048.")] = None,
    seed: Annotated[
        int | None, option("Decides the order of the rows, and the first weights. Default: 0.")
    ] = None,
    validation_rows: Annotated[
        int | None, option("Rows that choose the best adapter. Default: a twentieth.")
    ] = None,
    checkpoint_every: Annotated[float | None, option("Seconds between checkpoints. Default: 300.")] = None,
    hours: Annotated[float | None, option("Stop after so much time on machines.")] = None,
    fit: Annotated[bool, typer.Option("--fit", help="Shorten the schedule to end within --hours.")] = False,
    max_cost: Annotated[
        float | None, option("Stop in time to cost no more, at your machines' and endpoints' prices.")
    ] = None,
    no_gguf: Annotated[bool, typer.Option("--no-gguf", help="Make no GGUF of the adapter.")] = False,
    name: Annotated[str, option("A name, to tell it from other rounds.")] = "",
    config: Annotated[
        Path | None, option("Repeat what `rounds config` printed. Other flags outrank it.")
    ] = None,
    key: Annotated[str, option("A retry with the same key returns the same round.")] = "",
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Upload data and start a round. The project is created if it is new."""
    if not (data or config):
        raise Refusal("A round needs data: add --data FILE.")
    if parent not in ("", "live") and not parent.isdecimal():
        raise Refusal("--from takes a round's id, or live.")
    options = {
        "epochs": epochs,
        "max_steps": max_steps,
        "batch_size": batch_size,
        "lr": lr,
        "search": search,
        "rank": rank,
        "max_length": max_length,
        "seed": seed,
        "method": method,
        "objective": objective and objective.lower(),
        "beta": beta,
        "samples": samples,
        "precision": precision,
        "thinking": thinking,
        "validation_rows": validation_rows,
        "no_exam": no_exam,
        "checkpoint_every": checkpoint_every,
        "hours": hours,
        "fit": fit,
        "machine": machine,
        "gpu_memory": gpu_memory,
        "allow_cpu": allow_cpu,
        "gpus": gpus,
        "no_gguf": no_gguf,
        "launch": launch,
        "max_cost": max_cost,
        "margin": margin,
    }
    new: dict[str, Any] = {field: value for field, value in options.items() if value is not None}
    read_as = {}
    if config:
        from training.config import read

        given = {field: value for field, value in new.items() if value is not False or field == "thinking"}
        known = read(text := read_text(config, "the config", "--config"))
        new, read_as = (
            given | {"config": text},
            {each.name: each.mapping for each in filter(None, [*known.datasets, known.exam])},
        )
    new["name"] = name
    new |= {"student": student_name(student), "revision": revision, "parent": parent or None}
    new |= {"system": system_prompt(system_file, no_system), "exam_rows": exam_rows, "scorer": scorer}
    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    remembered = new.get("objective") not in ("dpo", "kto")  # an answer column would make examples of pairs
    new |= teaching(teacher, instruction, choices, schema) | judging(judge, rubric)
    new |= bring_material(
        project, data, more_data, exam, mapping, accept_skipped, bool(teacher), remembered, read_as
    )
    new["key"] = key or uuid.uuid4().hex  # with a key, the request is safe to repeat
    conclude_round(hub(), start("rounds", new), follow, as_json)


def trial(
    project: str,
    student: Annotated[
        list[str], option("A student, round:ID, live or endpoint:NAME. Give it once for each.")
    ],
    more_data: MoreData = None,
    data: Data = None,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    accept_skipped: AcceptSkipped = False,
    system_file: SystemFile = None,
    no_system: Annotated[bool, typer.Option("--no-system", help="Drop the project's system prompt.")] = False,
    exam: ExamFile = "",
    exam_rows: ExamRows = None,
    scorer: Scorer = "",
    judge: Judge = "",
    rubric: Rubric = None,
    guard: Annotated[str, option("Sit this guard, and leave the project's exam as it is.")] = "",
    train_steps: Annotated[int | None, option("Also give each student a round of so many steps.")] = None,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Have several students sit the project's exam, and rank them."""
    new: dict[str, Any] = {"students": [student_name(name) for name in student], "train_steps": train_steps}
    new["guard"] = guard
    new |= {"system": system_prompt(system_file, no_system), "exam_rows": exam_rows, "scorer": scorer}
    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    new |= judging(judge, rubric) | bring_material(project, data, more_data, exam, mapping, accept_skipped)
    document = start("trials", new)
    document = follow_trial(patient(hub()), document) if follow else document
    show(document, as_json, describe_trial(document, hub().url))
    if follow and document["state"] != "done":
        raise AfterOutput(f"Trial {document['id']} did not end done: it is {document['state']}.")
