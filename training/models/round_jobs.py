from datetime import datetime

from django.db import models

from machines.models import Job

State = Job.State
_STOPPING_FOR_IT = (
    "stop_cause != '' AND ended_for = (SELECT job_id FROM training_round r WHERE r.id = link.round_id)"
)
# What a row makes of its round's state. A row's standing is the first of these that it meets, and the row
# with the lowest standing decides. Until its training is done, a round has only that, its labelling and its
# search. They are SQL, since Django takes 30 ms to build and compile them as expressions, each time.
STANDINGS = [
    ("role = 'training' AND 'cancelled' IN (left_as, job.state)", State.CANCELLED),
    (f"role = 'labelling' AND job.state = 'running' AND (left_as = '' OR {_STOPPING_FOR_IT})", State.RUNNING),
    ("role = 'labelling' AND left_as = '' AND NOT handled", State.RUNNING),
    ("role = 'labelling' AND left_as = '' AND job.state = 'queued'", State.QUEUED),
    ("role = 'labelling' AND left_as = '' AND job.state = 'failed'", State.FAILED),
    ("role = 'search' AND job.state = 'running'", State.RUNNING),
    ("role = 'search' AND NOT handled", State.RUNNING),
    ("role = 'search' AND job.state = 'queued'", State.QUEUED),
    ("role = 'training' AND job.state = 'stopped' AND NOT handled", State.RUNNING),
    *((f"role = 'training' AND job.state = '{state}'", state) for state in State if state != State.DONE),
    ("'cancelled' IN (left_as, job.state)", State.CANCELLED),
    (f"job.state = 'running' AND (left_as = '' OR {_STOPPING_FOR_IT})", State.RUNNING),
    ("job.state = 'queued' AND left_as = ''", State.RUNNING),
    ("NOT handled AND (left_as = '' OR job.state = 'done')", State.RUNNING),
    ("job.state != 'done' AND (left_as = 'failed' OR left_as = '' AND job.state = 'failed')", State.FAILED),
    ("job.state != 'done'", State.STOPPED),
    ("job.state = 'done'", State.DONE),
]
_WHENS = " ".join(f"WHEN {met} THEN {n}" for n, (met, _) in enumerate(STANDINGS))
# A search's run that is over decides nothing: how it ended has gone to the training job, if it matters.
_RUN_IS_OVER = "role = 'search' AND handled AND job.ended_at IS NOT NULL"
_STANDING = f"CASE WHEN {_RUN_IS_OVER} THEN {len(STANDINGS) - 1} {_WHENS} END"
_STATES = " ".join(f"WHEN {n} THEN '{state}'" for n, (_, state) in enumerate(STANDINGS))
_ROWS = "training_roundjob link JOIN machines_job job ON job.id = link.job_id"


class StandingOf(models.Func):
    template = f"(SELECT {_STANDING} FROM {_ROWS} WHERE link.id = %(expressions)s)"
    output_field = models.IntegerField()


class StateOfRound(models.Func):
    template = (
        f"(SELECT CASE MIN({_STANDING}) {_STATES} END FROM {_ROWS} "
        "WHERE link.round_id = %(expressions)s AND role != 'earlier')"
    )
    output_field = models.CharField()


class RoundJobQuerySet(models.QuerySet["RoundJob"]):
    def current(self) -> "RoundJobQuerySet":
        return self.exclude(role=RoundJob.Role.EARLIER)

    def training(self) -> "RoundJobQuerySet":
        return self.filter(role__in=RoundJob.TRAINS)

    def sittings(self) -> "RoundJobQuerySet":
        return self.current().exclude(role__in=[*RoundJob.TRAINS, RoundJob.Role.LABELLING])

    def awaiting(self) -> "RoundJobQuerySet":
        return self.current().filter(left_as="")

    def with_standing(self) -> "RoundJobQuerySet":
        return self.annotate(standing=StandingOf("pk"))

    def leave(self, state: str, cause: str, reason: str, now: datetime) -> None:
        self.update(left_as=state, cause=cause, reason=reason, left_at=now)

    def rejoin(self) -> None:
        self.update(left_as="", cause="", reason="", left_at=None)


class RoundJob(models.Model):
    """One of a round's jobs. A round can stop awaiting one that it shares, which goes on for the others."""

    class Role(models.TextChoices):
        TRAINING = "training"
        SEARCH = "search"  # a short run at one rate, before the training
        BASELINE = "baseline"  # the sitting of what the adapter must beat
        SITTING = "sitting"
        LABELLING = "labelling"  # of one of its datasets
        TEACHER = "teacher"  # the teacher's sitting
        GUARD = "guard"  # the adapter's or the baseline's sitting of a further exam
        JUDGING = "judging"  # of one of its sittings
        EARLIER = "earlier"  # from before a Resume: it stays in the cost and the log, and decides nothing

    TRAINS = (Role.TRAINING, Role.SEARCH)  # these jobs are the round's alone

    round = models.ForeignKey("training.Round", models.CASCADE, related_name="links")
    job = models.ForeignKey(Job, models.CASCADE, related_name="links")
    role = models.CharField(max_length=16, choices=Role)
    reused = models.BooleanField(default=False)  # it was done beforehand, so it is in neither cost nor log

    # How the round stopped awaiting the job, if it has.
    left_as = models.CharField(max_length=16, choices=State, blank=True)
    cause = models.CharField(max_length=32, blank=True)
    reason = models.TextField(blank=True)
    left_at = models.DateTimeField(null=True)

    objects = RoundJobQuerySet.as_manager()

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["round", "job"], name="one_link_to_a_job")]

    def __str__(self) -> str:
        return f"{self.role} of round {self.round_id}"

    @property
    def state(self) -> str:
        return STANDINGS[self.standing][1]  # type: ignore[attr-defined]
