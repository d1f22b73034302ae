"""Makes a dataset of a project's requests. It also has the rows of the one before, whose requests may have
expired."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from django.db import transaction
from django.db.models import Q, Sum
from django.utils import timezone

from machines import wake
from machines.chores import chore
from machines.files import quota, store
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, Message, answer_text, as_context, dump_line
from training.datasets.importing import give_up
from training.models import Choice, Dataset, KeptRequest, Project, Sitting
from training.models.datasets import Form
from training.readers import Report
from training.readers.examples import fingerprint, key_of
from training.readers.tally import Tally
from training.requests.keeping import SLICE

ACCEPTED = KeptRequest.Feedback.ACCEPTED
LABELLED = ~Q(teacher_answer="") | Q(feedback=ACCEPTED)
TEACHER, PERSON = 1, 2  # whose word outranks whose


@transaction.atomic
def begin(project: Project) -> Dataset:
    """While nothing has changed, it is the last one again."""
    Project.objects.lock(project.pk)
    last = project.datasets.exclude(state=Dataset.State.FAILED).first()
    if last and (last.state == Dataset.State.IMPORTING or not has_changed(project, last)):
        return last
    chosen = Choice.objects.filter(first__exam__project=project).exclude(gain=0)
    if not (last or project.requests.filter(LABELLED).exists() or chosen.exists()):
        raise Refusal(
            f"{project.name} has kept no request with a teacher's answer or a person's feedback. "
            "Serve it with a teacher, and keep requests (--keep-days).",
            409,
        )
    name = f"Requests to {project.name}, {timezone.localtime():%Y-%m-%d %H:%M}"
    fill.soon(dataset := Dataset.objects.create(owner=project.owner, name=name, requests_of=project))
    project.data.add(dataset)
    wake.owner(project.owner_id)
    return dataset


def made_at(dataset: Dataset) -> int:
    """The id of the version that read the requests."""
    first = [*dataset.lineage()][-1]
    return first.pk if first.version == 1 else 0


def has_changed(project: Project, last: Dataset) -> bool:
    """A later dataset may have been deleted."""
    lacking = project.requests.filter(Q(fresh=True) | Q(dataset__gt=last.pk))
    chosen = Choice.objects.filter(first__exam__project=project, at__gt=last.created_at)
    return (
        chosen.exists() or lacking.exists() or project.forgotten.filter(dataset__gte=made_at(last)).exists()
    )


def label_of(request: KeptRequest) -> tuple[int, Message | None]:
    if request.feedback != ACCEPTED:
        return TEACHER, request.teacher_turn
    if request.correction or request.good:
        return PERSON, request.corrected_turn or request.given_turn
    other = None if request.by_teacher or request.agrees else request.teacher_turn
    return (TEACHER, other) if other else (PERSON, request.given_turn)


def opinion(request: KeptRequest, turn: Message) -> Example:
    """A thumb rates the answer that the app got, and whatever takes that answer's place makes a pair."""
    if request.feedback != ACCEPTED or not (given := request.given_turn):
        return {}
    if answer_text(given).strip() != answer_text(turn).strip():
        return {"rejected": given}
    return {"good": bool(request.good or request.correction)}


def choices(project: Project) -> Iterator[Example]:
    """What people chose blind. Their prompts are an exam's, so they are examined on, and never trained on."""
    made = Choice.objects.filter(first__exam__project=project).values("first", "second", "row")
    votes = list(made.annotate(gain=Sum("gain")).exclude(gain=0).order_by("first", "second", "row"))
    sittings = Sitting.objects.in_bulk({each[side] for each in votes for side in ("first", "second")})
    for vote in votes:
        pair = [sittings[vote["first"]], sittings[vote["second"]]]
        worse, better = (each.answers[vote["row"]].text for each in pair[:: 1 if vote["gain"] > 0 else -1])
        asked = pair[0].exam.rows[vote["row"]]
        if worse.strip() and better.strip():
            row: Example = {
                "messages": [*as_context(asked["messages"]), {"role": "assistant", "content": better}],
                "rejected": {"role": "assistant", "content": worse},
                "key": asked["key"],
                "group": asked["group"],
                "unexamined": True,
            }
            yield row | ({"tools": asked["tools"]} if "tools" in asked else {})


@dataclass(slots=True)
class Pick:
    """Of the requests that ask the same, the one that gives the row."""

    weight: int = 0
    pk: int = 0
    drawn: bool = False
    kept: bool = False  # the last dataset has its row
    fresh: bool = False  # its label is newer than any edit of its row


class Maker:
    def __init__(self, dataset: Dataset) -> None:
        project = dataset.requests_of
        assert project
        self.dataset, self.project, self.tally = dataset, project, Tally()
        self.earlier = project.datasets.filter(state=Dataset.State.READY).first()
        since = project.forgotten.filter(dataset__gte=made_at(self.earlier) if self.earlier else 0)
        self.forgotten = set(since.values_list("key", flat=True))
        self.chosen: dict[str, Pick] = {}
        self.read: list[int] = []
        self.form = self.earlier.form if self.earlier else Form()

    def labelled(self) -> Iterator[KeptRequest]:
        """A slice at a time, so that no cursor stays open while requests arrive."""
        rows, last = self.project.requests.filter(LABELLED).order_by("pk"), 0
        while some := list(rows.filter(pk__gt=last)[:SLICE]):
            yield from some
            last = some[-1].pk

    def choose(self) -> None:
        systems, schemas = Counter[str](), set(self.form.schemas)
        for request in self.labelled():
            self.read.append(request.pk)
            weight, turn = label_of(request)
            if request.has_secret or not turn:
                continue
            choice = self.chosen.setdefault(request.key, Pick())
            choice.drawn |= request.drawn
            if weight >= choice.weight:
                choice.weight, choice.pk, choice.fresh = weight, request.pk, request.fresh
            systems[request.system] += request.token is not None or request.by_teacher
            schemas.add(request.schema)
        # The first dataset decides, so that all of a project's rows and its exam have one form.
        constant = next(iter(+systems)) if len(+systems) == 1 else ""
        self.form = Form(
            left_out=self.form.left_out if self.earlier else constant, schemas=sorted(schemas)[:1000]
        )

    def old_rows(self) -> Iterator[Example]:
        for row in self.earlier.rows() if self.earlier else ():
            if "request" not in row:  # a fix that was added, or a blind choice, which is read anew
                yield from [row] * ("corrected" in row and "unexamined" not in row)
                continue
            weight, new = TEACHER if "by" in row else PERSON, self.chosen.get(row["request"])
            if row["request"] in self.forgotten:
                continue
            if new and new.weight >= weight and (new.fresh or "corrected" not in row):
                new.drawn, new.kept = new.drawn or "unexamined" not in row, True
            else:
                self.chosen.pop(row["request"], None)
                yield row

    def has_taken(self, request: KeptRequest) -> bool:
        return bool(self.earlier and not request.fresh and (request.dataset or math.inf) <= self.earlier.pk)

    def new_rows(self) -> Iterator[Example]:
        for request in self.labelled():
            choice, (weight, turn) = self.chosen.get(request.key), label_of(request)
            # One that is neither new nor among the old rows has been deleted from them.
            if choice and choice.pk == request.pk and turn and (choice.kept or not self.has_taken(request)):
                row = example(request, turn, self.form) | opinion(request, turn)
                row |= {"by": request.teacher} if weight == TEACHER else {}
                yield row if choice.drawn else row | {"unexamined": True}

    def lines(self) -> Iterator[bytes]:
        for line, row in enumerate(chain(self.old_rows(), self.new_rows(), choices(self.project)), 1):
            row["line"] = line
            self.tally.keep(row)
            yield dump_line(row)


def example(request: KeptRequest, answer: Message, form: Form) -> Example:
    """Earlier answers are only context: they may be the adapter's own. A conversation's first question is its
    group, so all its turns are on one side."""
    question = request.question
    turns = question.pop("messages")[bool(form.left_out) and request.system == form.left_out :]
    opening = next((turn["content"] for turn in turns if turn["role"] == "user"), "")
    row: Example = {
        "messages": [*as_context(turns), answer],
        "key": key_of(turns),
        "group": fingerprint(opening),
    }
    return row | {"request": request.key} | ({"tools": question["tools"]} if question else {})


@chore(
    lambda: Dataset.objects.filter(state=Dataset.State.IMPORTING, version=1).exclude(requests_of=None),
    give_up=give_up,
)
def fill(dataset: Dataset) -> None:
    maker = Maker(dataset)
    maker.choose()
    waiting = Dataset.objects.filter(pk=dataset.pk)
    try:
        quota.require(dataset.owner_id, maker.project.serving.kept_bytes // 2 if maker.read else 0)
        file = store.save(dataset.owner_id, "dataset.jsonl", maker.lines())
        maker.tally.fill(report := Report(container="Requests", shape="conversations", kind="chat"))
        if not report.kept:
            store.release([file])
            raise Refusal("No kept request has an answer to learn from. Those with a secret are left out.")
    except Refusal as refusal:
        waiting.update(state=Dataset.State.FAILED, reason=str(refusal))
    else:
        if maker.form.left_out:
            report.notes.append("The system prompt that the requests share is left out, here and in serving.")
        ready = {"state": Dataset.State.READY, "progress": 1, "report": report.model_dump()}
        if waiting.update(file=file, form=maker.form, **ready):
            note_taken(dataset, iter(maker.read))
        else:
            store.release([file])
    wake.owner(dataset.owner_id)


def note_taken(dataset: Dataset, ids: Iterator[int]) -> None:
    while some := list(islice(ids, SLICE)):
        taken = KeptRequest.objects.filter(pk__in=some)
        taken.filter(dataset=None, has_secret=False).update(dataset=dataset.pk)
        taken.filter(fresh=True).update(fresh=False)
