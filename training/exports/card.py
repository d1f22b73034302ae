"""A round's model card, written when it is asked for, so that it has the newest scores."""

import json
import re
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from nodeagent.protocol import units
from nodeagent.protocol.specs import Student
from training.exams import choices
from training.exports import artifacts
from training.models import Round, Sitting

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full fine-tuning", "scratch": "training from scratch"}


class Card(BaseModel):
    name: str
    text: str  # Markdown


def write(round: Round) -> Card:
    artifacts.adapter_of(round)  # refuses a round that has made nothing
    sections = (opening, data, recipe, scores, files, system_prompt)
    parts = filter(None, ("\n".join(section(round)) for section in sections))
    return Card(name=f"{round.project.name}-round-{round.pk}.md", text="\n\n".join(parts) + "\n")


def plain(text: object) -> str:
    """Names come from users, and must not be read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(str(text).split()))


def table(headings: list[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    for row in (headings, ["---"] * len(headings), *rows):
        yield f"| {' | '.join(map(plain, row))} |"


def opening(round: Round) -> Iterator[str]:
    base = [] if Student(id=round.student).is_folder else [f"base_model: {json.dumps(round.student)}"]
    base += [f"library_name: {'transformers' if round.whole_model else 'peft'}"]
    yield from ["---", *base, "pipeline_tag: text-generation", "---", ""]
    yield f"# {plain(round.project.name)}, {round}\n"
    yield (
        f"Made from {plain(round.student)} (revision {plain(round.revision[:12] or 'unknown')}) "
        f"by {METHODS[round.method]}, in a round begun on {round.created_at:%Y-%m-%d}."
    )
    if round.outside:
        yield "It was trained outside the hub, by its owner's script."
    if round.origin:
        yield f"It continues {round.origin}."
    steps = round.job.latest.step.steps if round.job.latest.step else None
    partial = "**It is partial:** the round had not finished." if round.partial else "The round finished."
    yield f"{partial} The weights are from step {units.number(round.adapter_step)} of {units.number(steps)}."


def data(round: Round) -> Iterator[str]:
    if datasets := list(round.datasets.all()):
        yield "## Data\n"
        rows = [[each, f"{each.findings.kept:,}", each.file and each.file.sha256[:12]] for each in datasets]
        yield from table(["dataset", "rows", "SHA-256"], rows)
    for dataset in datasets:
        labelled = {str(dataset.job.asking.brief.model.title): dataset.findings.kept} if dataset.job else {}
        for teacher, count in (dataset.findings.teachers or labelled).items():
            yield f"\nA teacher, {plain(teacher)}, made the labels of {count:,} rows in {plain(dataset)}."
    if datasets and (split := round.split) and "validation" in split:
        yield f"\n{split['train']:,} rows were for training, and {split['validation']:,} for validation."


def recipe(round: Round) -> Iterator[str]:
    names = ["method", "precision", "rank", "lr", "batch_size", "epochs", "max_steps", "max_length", "seed"]
    given = round.options.model_dump() | {"rank": None if round.whole_model else round.options.rank}
    names += [name for name in ("early_stop", "thinking") if given[name]]
    names += {"sft": [], "reward": ["objective", "samples"]}.get(given["objective"], ["objective", "beta"])
    if not round.outside:
        yield "## Recipe\n"
        yield from table(["option", "value"], [[n, given[n]] for n in names if given.get(n) is not None])
    if round.search.winner:
        yield f"\nThe rate is from a search of {len(round.search.rates)}. {round.search.reason}"


def scores(round: Round) -> Iterator[str]:
    yield "## Scores\n"
    sat = [
        *round.sittings,
        round.teacher_sitting,
        *(each for guard in round.guardings.all() for each in (guard.baseline, guard.sitting)),
        *(each for export in artifacts.of(round) for each in (export.rival, export.proof)),
    ]
    scored = [each for each in dict.fromkeys(sat) if each and each.figures]
    if not scored:
        yield "It has sat no exam."
        return
    yield from table(["model", "exam", "score", "95% interval"], [score_row(each) for each in scored])
    if round.verdict and round.baseline:
        yield f"\nVerdict against {plain(round.baseline.label)}: {round.verdict}."
    if round.standing.verdict:
        yield f"\nThe teacher is {plain(round.teacher)}. {round.standing.sentence}"
    if round.exam and (agreement := choices.agreement(round.exam)):
        yield f"\n{agreement.sentence}"


def score_row(sitting: Sitting) -> list[object]:
    exam, figures = sitting.exam, sitting.figures or {}
    score, low, high = (exam.scoring.show(figures[name]) for name in ("score", "low", "high"))
    seen = f", {figures['trained_on']:,} of them trained on" if figures["trained_on"] else ""
    name = exam if exam.guard else f"version {exam.version}"
    described = f"{name}: {exam.measure.rstrip(',')}, {exam.row_count:,} rows{seen}"
    return [sitting.label, described, score, f"{low} to {high}"]


def files(round: Round) -> Iterator[str]:
    adapter, name = artifacts.file_of(round, "peft")
    rows: list[list[object]] = [[name, units.size(adapter.size), adapter.sha256, "", ""]]
    for export in artifacts.of(round):
        tools = ", ".join(f"{tool} {version}" for tool, version in export.job.summary.versions.items())
        rows += [
            [export.file_name(kind), units.size(file.size), file.sha256, export.verification, tools]
            for kind, file in export.files.items()
            if kind.endswith("gguf")
        ]
    yield "## Files\n"
    yield from table(["file", "size", "SHA-256", "proof", "made with"], rows)


def system_prompt(round: Round) -> Iterator[str]:
    if round.system:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", round.system)), default=0))
        yield from [
            "## System prompt\n",
            "It was trained with this, and needs it.\n",
            fence,
            round.system,
            fence,
        ]
