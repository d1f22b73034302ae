from functools import cached_property
from operator import attrgetter
from typing import Self

from django.db import models
from django.urls import reverse
from django.utils import timezone

from machines.jobs import costs
from machines.jobs.transitions import BAD_ENDING
from machines.models import Attempt, Job, StoredFile
from machines.models.typed import TypedJSON
from nodeagent.protocol import exporting, families
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import COMPARING, WHOLE_MODEL, Method, Precision
from training.models.askings import Brief
from training.models.datasets import Dataset, Form
from training.models.exams import Exam, Sitting
from training.models.members import SharedQuerySet
from training.models.projects import Project
from training.models.round_jobs import RoundJob, StateOfRound
from training.models.searches import Contender, Run, Search, contenders
from training.models.status import Status, search_status, status_of
from training.options import Options
from training.scoring.margin import Standing
from webapp.accounts.models import User


class Examined(models.Model):
    """What a round or a trial asked of its project's exam, and the exam that it got."""

    system = models.TextField(blank=True)
    exam_rows = models.IntegerField(null=True)
    scorer = models.CharField(max_length=16, blank=True)
    judge = TypedJSON(Brief)
    exam = models.ForeignKey(Exam, models.RESTRICT, null=True, related_name="+")
    replaces_exam = models.IntegerField(null=True)  # the version that its exam file or scorer puts aside
    started_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")  # format 1 has none
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True


def links_with_jobs(path: str = "links") -> models.Prefetch:
    links = RoundJob.objects.with_standing().select_related("job__sitting")
    links = links.prefetch_related("job__attempts__machine", "job__charges")
    return models.Prefetch(path, links, to_attr="fetched_links")


class RoundQuerySet(SharedQuerySet["Round"]):
    def with_state(self) -> Self:
        return self.annotate(state=StateOfRound("pk"))

    def in_state(self, *states: str) -> Self:
        return self.with_state().filter(models.Q(state__in=states))

    def with_status(self) -> Self:
        related = self.select_related(
            "project__owner", "started_by", "job", "exam", "adapter", "sitting__job", "baseline__job"
        ).select_related("parent__sitting")
        return related.with_state().prefetch_related(
            "job__attempts__machine",
            "declines__by",
            "guardings__sitting__exam",
            "guardings__baseline",
            links_with_jobs(),
        )

    def unfinished(self) -> Self:
        """The first filter only spares most rounds the second."""
        going = RoundJob.objects.filter(models.Q(job__ended_at=None) | models.Q(job__handled=False))
        return self.filter(pk__in=going.values("round")).in_state(*Job.UNFINISHED)

    def unprepared(self) -> Self:
        """No job has their data yet."""
        runs = RoundJob.objects.filter(
            round=models.OuterRef("pk"), role=RoundJob.Role.SEARCH, job__ready=True
        )
        return self.filter(~models.Exists(runs), job__ready=False)

    def locked(self, round: "Round") -> "Round":
        """The round as it is now. Until the transaction ends, nothing else in its project is made, changed or
        removed."""
        Project.objects.lock(round.project_id)
        if found := self.select_related("project", "job").filter(pk=round.pk).first():
            return found
        raise Refusal(f"Round {round.pk} has been removed.", 404)


class Round(Examined):
    project = models.ForeignKey(Project, models.CASCADE, related_name="rounds")
    key = models.CharField(max_length=200, blank=True)
    name = models.CharField(max_length=100, blank=True)
    notes = models.TextField(blank=True)
    job = models.OneToOneField(Job, models.RESTRICT, related_name="round")
    student = models.CharField(max_length=300)
    revision = models.CharField(max_length=64, blank=True)
    parameters = models.BigIntegerField(null=True)
    family = models.CharField(max_length=64, blank=True)  # the student's `model_type`, once that is known
    # The round whose adapter it continues.
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    continues = models.BigIntegerField(null=True)  # its id, which outlasts it; 0 where format 1 has lost that
    options = TypedJSON(Options)  # after a search, with the rate that won
    search = TypedJSON(Search)

    datasets = models.ManyToManyField(Dataset, related_name="rounds")
    exam_source = models.ForeignKey(Dataset, models.RESTRICT, null=True, related_name="examined_rounds")
    form = TypedJSON(Form)  # of the requests among its data; it is asked in the same
    split = models.JSONField(null=True)  # how many rows went where
    # The groups that it trained on, and its parent's.
    trained = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")

    adapter = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")
    adapter_step = models.IntegerField(null=True)
    partial = models.BooleanField(default=False)
    sitting = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="rounds")
    baseline = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="rival_rounds")
    verdict = models.CharField(max_length=16, blank=True)  # against `baseline`, when both had sat
    teacher = TypedJSON(Brief)
    teacher_sitting = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="taught_rounds")
    standing = TypedJSON(Standing)  # beside the teacher: the owner's margin, and the rest when both had sat
    requested_at = models.DateTimeField(null=True)  # its owner has asked for promotion
    request_note = models.TextField(blank=True)

    objects = RoundQuerySet.as_manager()

    class Meta:
        ordering = ["-pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["project", "key"], condition=~models.Q(key=""), name="one_round_of_a_key"
            )
        ]

    def __str__(self) -> str:
        return f"round {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("round", args=[self.pk])

    @property
    def title(self) -> str:
        return f"Round {self.pk}: {self.name}" if self.name else f"Round {self.pk}"

    @property
    def seconds(self) -> float:
        """Of training, on machines."""
        jobs = (link.job for link in self.parts if link.role in RoundJob.TRAINS)
        return sum(attempt.seconds() for job in jobs for attempt in job.attempts.all())

    @property
    def sittings(self) -> list[Sitting]:
        return list(dict.fromkeys(sitting for sitting in (self.baseline, self.sitting) if sitting))

    @property
    def asked(self) -> list[Brief]:
        """Its teacher and its judge."""
        exam = self.exam if self.exam_id or self.options.no_exam or self.scorer else self.project.exam
        exam = self.project.exam if self.compares else exam
        return [self.teacher, exam.judge if exam else self.judge]

    @property
    def compares(self) -> bool:
        """It learns from preferences, and is examined on them."""
        return self.options.objective in COMPARING

    @property
    def present_exam(self) -> Exam | None:
        return self.project.preference_exam if self.compares else self.project.exam

    @property
    def present_guards(self) -> list[Exam]:
        """Those on which it must not get worse."""
        ordinary = [self.project.exam] if self.compares and self.project.exam else []
        return [*ordinary, *self.project.guards.order_by("guard")]

    @property
    def parts(self) -> list[RoundJob]:
        """Its rows of jobs, the training first. They are read once."""
        models.prefetch_related_objects([self], links_with_jobs())
        return self.fetched_links  # type: ignore[attr-defined]

    @property
    def jobs(self) -> list[Job]:
        """Those that are in its cost and its log."""
        return [link.job for link in self.parts if not link.reused]

    @property
    def runs(self) -> list[Run]:
        return [Run(link.job) for link in self.parts if link.role == RoundJob.Role.SEARCH]

    @property
    def contenders(self) -> list[Contender]:
        return contenders(self.search, self.runs)

    @property
    def searching(self) -> bool:
        return bool(self.search.rates) and not self.search.winner

    @property
    def lineage(self) -> list[Job]:
        """The jobs that trained its adapter, in order."""
        return [*(run.job for run in self.runs if run.lr == self.search.winner), self.job]

    @property
    def seconds_allowed(self) -> float | None:
        """A search's winner has only a part of them."""
        hours = self.options.hours
        return hours * 3600 if self.search.rates and hours else self.job.seconds_allowed

    @property
    def is_stopping(self) -> bool:
        ended_first = self.job.ended_at and (self.searching or not self.job.ready)  # before its other jobs
        return bool(self.job.stop_cause or ended_first)

    @property
    def needs_gpu(self) -> bool:
        return any(
            job.needs.began_on_gpu or job.needs.gpu_only
            for job in (self.job, *(run.job for run in self.runs))
        )

    @property
    def origin(self) -> str:
        """The adapter that it continues, if any."""
        if self.continues is None:
            return ""
        if self.parent_id:
            return f"round {self.parent_id}"
        return f"round {self.continues}, since removed" if self.continues else "a round that has been removed"

    @property
    def parent_sitting(self) -> Sitting | None:
        """Where it started from, on the same exam. A round can beat its baseline and yet have lost ground."""
        sitting = self.parent.sitting if self.parent else None
        if sitting and sitting.figures and sitting.exam_id == self.exam_id and sitting.pk != self.baseline_id:
            return sitting
        return None

    @property
    def verdict_text(self) -> str:
        rival = self.baseline.label if self.baseline else ""
        joint = "from" if self.verdict == "cannot tell" else "than"
        return self.verdict and f"{self.verdict} {joint} {rival}"

    @property
    def has_finished_adapter(self) -> bool:
        return self.job.state == Job.State.DONE and bool(self.adapter_id) and not self.partial

    @property
    def can_examine_partial(self) -> bool:
        return (
            self.job.state in Job.RESUMABLE
            and bool(self.adapter_id)
            and self.status.state != Job.State.CANCELLED
        )

    @property
    def declined(self) -> "Decline | None":
        """The staff's answer to its newest request, if that was no."""
        declines = list(self.declines.all())
        return declines[-1] if declines and not self.requested_at and not self.promotions.exists() else None

    @property
    def method(self) -> Method:
        return self.options.method

    @property
    def precision(self) -> Precision:
        """In which its adapter answers."""
        return "fp32" if self.job.summary.overflowed else self.options.precision

    @property
    def whole_model(self) -> bool:
        return self.method in WHOLE_MODEL

    @property
    def outside(self) -> bool:
        return self.job.kind == Job.OUTSIDE

    @property
    def resumes_on_the_hub(self) -> bool:
        """An owner's own script trains on only when it is run again."""
        return not self.outside or self.job.state == Job.State.DONE or self.job.cause == BAD_ENDING

    @property
    def no_gguf_reason(self) -> str:
        family = self.family or (loaded.family if (loaded := self.job.latest.loaded) else "")
        if not family or ((known := families.of(family)) and known.gguf):
            return ""
        return (
            f"There is no GGUF for a student of the family {family}, only for {exporting.exportable()}. "
            f"It still downloads as a {'model' if self.whole_model else 'PEFT'} folder."
        )

    @property
    def cost(self) -> float | None:
        """Without what others paid for on a shared job. A launched machine costs while it starts, too."""
        paid = (each for job in self.jobs for each in job.payments if each.payer in (None, self.job_id))
        found = [cost for each in paid if (cost := each.cost()) is not None]
        if self.options.launch and (idle := costs.beyond_attempts(self.job_id, timezone.now())):
            found.append(idle)
        return sum(found) if found else None

    @property
    def expected_cost(self) -> float | None:
        """By the end of training, at the present pace and price."""
        live = next((each for each in self.job.attempts.all() if each.state == Attempt.State.LIVE), None)
        step = self.job.latest.step
        if not (live and step) or live.price is None or step.seconds_left is None:
            return None
        return (self.cost or 0) + live.price * step.seconds_left / 3600

    @cached_property
    def status(self) -> Status:
        current = (link for link in self.parts if link.role != RoundJob.Role.EARLIER)
        if not (deciding := min(current, key=attrgetter("standing"), default=None)):
            raise RoundJob.DoesNotExist(f"Round {self.pk} has no jobs.")
        runs = self.runs if self.searching and deciding.role != RoundJob.Role.LABELLING else []
        status = search_status(deciding, self.job, runs) if runs else status_of(deciding)
        if getattr(self, "state", "") in Job.UNFINISHED and not status.unfinished:
            # It ended after its own row was read, so that row lacks the adapter or the verdict.
            return Status(Job.State.RUNNING, status.stage, "Ending")
        return status


class Sides(models.Model):
    """Where a round's rows went, by their numbers among those that its objective takes, from zero."""

    round = models.OneToOneField(Round, models.CASCADE, related_name="sides")
    datasets = models.JSONField()  # their ids, in order
    left_out = models.JSONField()
    validation = models.JSONField()
    given = models.BooleanField(default=False)  # by a config, and not drawn

    def __str__(self) -> str:
        return f"sides of round {self.round_id}"


class Guarding(models.Model):
    """A further exam that a round sat when it ended, beside its baseline."""

    round = models.ForeignKey(Round, models.CASCADE, related_name="guardings")
    sitting = models.ForeignKey(Sitting, models.RESTRICT, related_name="+")
    baseline = models.ForeignKey(Sitting, models.RESTRICT, related_name="+")

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"{self.sitting.exam} of round {self.round_id}"


class Candidate(Round):
    """A round whose owner has asked for its promotion."""

    class Meta:
        proxy = True


class Decline(models.Model):
    """Staff have refused an owner's request for promotion."""

    round = models.ForeignKey(Round, models.CASCADE, related_name="declines")
    by = models.ForeignKey(User, models.PROTECT, related_name="+")
    at = models.DateTimeField(auto_now_add=True)
    reason = models.TextField(blank=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"{self.by} declined its promotion. {self.reason or 'They gave no reason.'}"
