"""OpenAI's fine-tuning jobs, as rounds. A file is a dataset, and the suffix names the project."""

import re
from typing import Annotated, Any, Literal

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.http import Http404
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from machines.chores import chore
from machines.models import Job
from nodeagent.protocol.errors import Refusal
from training.models import Dataset, Round, Tuning
from training.options import Name, NewRound
from training.rounds import control, creating
from webapp.accounts.models import User

Auto = BeforeValidator(lambda given: None if given == "auto" else given)
TUNED = re.compile(r"[\w./@+-]+:([0-9]{1,18})")  # an earlier job's `fine_tuned_model`


class Hyperparameters(BaseModel):
    n_epochs: Annotated[int | None, Auto] = Field(None, ge=1, le=10_000)
    batch_size: Annotated[int | None, Auto] = Field(None, ge=1, le=65_536)
    learning_rate_multiplier: Annotated[float | None, Auto] = Field(None, gt=0, le=100)
    beta: Annotated[float | None, Auto] = Field(None, gt=0, le=10)


class Tuned(BaseModel):
    hyperparameters: Hyperparameters | None = None


class Method(BaseModel):
    type: Literal["supervised", "dpo"] = "supervised"
    supervised: Tuned | None = None
    dpo: Tuned | None = None


class Asked(Tuned):
    model: Name = Field(min_length=1)
    training_file: Name
    validation_file: Name | None = None
    suffix: Name | None = Field(None, max_length=64)
    seed: int | None = Field(None, ge=0, lt=2**32)
    method: Method = Method()
    metadata: dict[Name, Annotated[str, Field(max_length=512, pattern=r"^[^\x00]*$")]] | None = Field(
        None, max_length=16
    )

    @property
    def chosen(self) -> Hyperparameters:
        own: Tuned | None = getattr(self.method, self.method.type)
        return (own and own.hyperparameters) or self.hyperparameters or Hyperparameters()


def number_in(name: str, prefix: str) -> int:
    found = re.fullmatch(rf"{prefix}-([0-9]{{1,18}})", name)
    return int(found[1]) if found else 0


def files_of(user: User) -> QuerySet[Dataset]:
    return Dataset.objects.owned_by(user).exclude(source=None).select_related("source")


def file_named(user: User, name: str) -> Dataset:
    if dataset := files_of(user).filter(pk=number_in(name, "file")).first():
        return dataset
    raise Refusal(f"There is no file {name}.", 404)


def named(user: User, name: str) -> Tuning:
    if tuning := Tuning.objects.filter(owner=user, pk=number_in(name, "ftjob")).first():
        return tuning
    raise Refusal(f"There is no fine-tuning job {name}.", 404)


def create(user: User, asked: Asked) -> Tuning:
    """If its files have been read, what is wrong with it is refused now."""
    files = [file_named(user, each) for each in (asked.training_file, asked.validation_file) if each]
    reading = any(each.state == Dataset.State.IMPORTING for each in files)
    tuning = Tuning.objects.create(owner=user, asked=asked.model_dump(), waits=reading)
    if reading:
        tuning.files.set(files)
        return tuning
    try:
        start(tuning)
    except Refusal:
        tuning.delete()
        raise
    return Tuning.objects.get(pk=tuning.pk)


def start(tuning: Tuning) -> None:
    asked, user = Asked(**tuning.asked), tuning.owner
    chosen, earlier = asked.chosen, TUNED.fullmatch(asked.model)
    given: dict[str, Any] = {
        "project": re.sub(r"[^\w.-]+", "-", asked.suffix or "").strip(".-")[:60] or f"ft-{tuning.pk}",
        "datasets": [file_named(user, asked.training_file).pk],
        "exam": file_named(user, asked.validation_file).pk if asked.validation_file else None,
        "objective": "dpo" if asked.method.type == "dpo" else "sft",
        "parent" if earlier else "student": int(earlier[1]) if earlier else asked.model,
        "system": "",  # the rows have their own
        "key": str(tuning),
        "name": str(tuning),
        "epochs": chosen.n_epochs,
        "batch_size": chosen.batch_size,
        "beta": chosen.beta,
        "seed": asked.seed,
    }
    if given["exam"] in given["datasets"]:  # the same file twice is one dataset
        given["exam"] = None
    try:
        new = NewRound(**{name: value for name, value in given.items() if value is not None})
        round = creating.create(user, new, chosen.learning_rate_multiplier or 1)
    except (Http404, ValidationError) as error:
        raise Refusal(str(error)) from None
    except Refusal as refusal:
        refusal.status = 400 if refusal.status == 409 else refusal.status  # OpenAI's clients repeat a 409
        raise
    with transaction.atomic():
        now = Tuning.objects.select_for_update(no_key=True).get(pk=tuning.pk)
        Tuning.objects.filter(pk=tuning.pk).update(round=round, waits=False)
        if tuning.waits and not now.waits:  # it was cancelled meanwhile
            control.cancel(round)


def ready() -> QuerySet[Tuning]:
    reading = Tuning.files.through.objects.filter(
        tuning=OuterRef("pk"), dataset__state=Dataset.State.IMPORTING
    )
    return Tuning.objects.filter(~Exists(reading), waits=True)


def give_up(tuning: Tuning, reason: str) -> None:
    Tuning.objects.filter(pk=tuning.pk, waits=True).update(waits=False, error=reason)


@chore(ready, give_up=give_up)
def start_when_read(tuning: Tuning) -> None:
    try:
        start(tuning)
    except Refusal as refusal:
        give_up(tuning, str(refusal))


def cancel(tuning: Tuning) -> Tuning:
    if not Tuning.objects.filter(pk=tuning.pk, waits=True).update(waits=False):
        tuning.refresh_from_db()
        if not (round := round_of(tuning)) or round.status.state not in Job.UNFINISHED:
            raise Refusal(f"{tuning} has ended, so there is nothing to cancel.")
        control.cancel(round)
    return Tuning.objects.get(pk=tuning.pk)


def round_of(tuning: Tuning) -> Round | None:
    return Round.objects.with_status().filter(pk=tuning.round_id or 0).first()
