"""Rounds, sittings, trials and projects as the API gives them. Unknown is null."""

from datetime import datetime
from typing import Any

from ninja import Field, Schema

from nodeagent.protocol.habits import Habits
from training.exams import choices
from training.exams.choices import Agreement
from training.models import Entry, Exam, Round, Trial
from training.options import Options
from training.scoring.figures import FieldScore, Figures
from training.scoring.margin import Standing


class ExamOut(Schema):
    version: int | None = Field(description="Null for a dataset's own rows.")
    guard: str = Field(description="Its name, if it is one.")
    scorer: str
    answer_limit: int = Field(description="In bytes.")
    rows: int = Field(alias="row_count")
    groups: int = Field(alias="group_count")
    source: str
    unit: str = Field(alias="scoring.unit", description="Empty where a score is a share, from 0 to 1.")
    labelled_by: str = Field(description="The models that gave references. A score is then agreement.")
    judge: str = Field(alias="judge.model.name")
    rubric: str = Field(alias="judge.instruction")
    judge_agreement: Agreement | None = Field(description="With people's blind choices.")

    @staticmethod
    def resolve_judge_agreement(exam: Exam) -> Agreement | None:
        return choices.agreement(exam)


class GuardingOut(Schema):
    exam: ExamOut = Field(alias="sitting.exam")
    sitting: int = Field(alias="sitting_id")
    baseline: int = Field(alias="baseline_id")
    score: float | None = Field(alias="sitting.score")
    baseline_score: float | None = Field(alias="baseline.score")


class AttemptOut(Schema):
    number: int
    machine: str = Field(alias="machine.name")
    devices: list[str]
    state: str
    outcome: str
    cause: str
    reason: str
    cost: float | None
    first_step: int | None
    last_step: int | None
    started_at: datetime
    ended_at: datetime | None


class AdapterOut(Schema):
    size: int
    sha256: str


class DeclineOut(Schema):
    by: str = Field(alias="by.username")
    at: datetime
    reason: str


class RunOut(Schema):
    pause: int = Field(description="The step up to which it was to train.")
    validation_loss: float | None = Field(description="The lowest up to there.")
    attempts: list[AttemptOut] = Field(alias="job.attempts")


class ContenderOut(Schema):
    lr: float
    state: str = Field(
        description="`won`, `out`, `diverged`, `unfinished`, `paused`, or the state of its job."
    )
    step: int | None
    validation_loss: float | None = Field(
        None, alias="measured.validation_loss", description="Of its last run that has one."
    )
    machines: list[str]
    runs: list[RunOut]


class SearchOut(Schema):
    rates: list[float] = Field(alias="search.rates", description="The round's own is first.")
    winner: float | None = Field(alias="search.winner", description="The rate that won.")
    reason: str | None = Field(description="Why it won.")
    recipes: list[ContenderOut] = Field(alias="contenders", description="From the lowest rate up.")

    @staticmethod
    def resolve_reason(round: Round) -> str | None:
        return round.search.reason or None


class RoundOut(Schema):
    id: int
    name: str
    notes: str
    project: str
    url: str = Field(alias="get_absolute_url")
    student: str
    revision: str | None
    state: str = Field(alias="status.state")
    phase: str = Field(alias="status.phase")
    reason: str | None = Field(description="Why it waits or how it ended, as a sentence.")
    cause: str | None = Field(description="The same in a word, such as `deadline` or `no_machine`.")
    done: int | None = Field(alias="status.done", description="Progress within the phase, of `total`.")
    total: int | None = Field(alias="status.total")
    unit: str = Field(alias="status.unit")
    seconds_left: float | None = Field(alias="status.seconds_left")
    step: int | None = Field(None, alias="job.latest.step.step")
    steps: int | None = Field(None, alias="job.latest.step.steps")
    loss: float | None = Field(None, alias="job.latest.step.loss")
    lr: float | None = Field(None, alias="job.latest.step.lr")
    grad_norm: float | None = Field(None, alias="job.latest.step.grad_norm")
    tokens_per_second: float | None = Field(None, alias="job.latest.step.tokens_per_second")
    peak_memory_mib: int | None = Field(None, alias="job.latest.step.peak_memory_mib")
    validation_loss: float | None = Field(None, alias="job.latest.validation.loss")
    objective: str = Field(alias="options.objective")
    margin: float | None = Field(None, alias="job.latest.step.margin")
    reward: float | None = Field(None, alias="job.latest.step.reward")
    distance: float | None = Field(None, alias="job.latest.step.distance", description="From the reference.")
    sampled_groups: int | None = Field(None, alias="job.latest.step.groups")
    skipped_groups: int | None = Field(
        None, alias="job.latest.step.skipped", description="With equal rewards."
    )
    checkpoint_step: int | None = Field(alias="job.checkpoint_step")
    attempts: list[AttemptOut] = Field(alias="job.attempts")
    cost: float | None = Field(description="Of its attempts and calls that have a price.")
    expected_cost: float | None = Field(description="By the end of training, at the present pace.")
    outside: bool = Field(description="Whether its owner's own script trains it.")
    no_gguf_reason: str = Field(description="Empty, unless its student's family cannot be exported.")
    options: Options
    search: SearchOut | None
    habits: Habits | None = Field(alias="job.summary.habits", description="Once it has trained.")
    split: dict[str, Any] | None
    parent: int | None = Field(description="The round that it continues, even if that has been removed.")
    started_by: str | None = Field(None, alias="started_by.username")
    replaces_exam: int | None = Field(description="The version that its exam file or scorer puts aside.")
    adapter: AdapterOut | None
    adapter_step: int | None
    partial: bool
    exam: ExamOut | None
    sitting: int | None = Field(alias="sitting_id")
    baseline: int | None = Field(alias="baseline_id")
    score: float | None = Field(None, alias="sitting.score")
    whole_records: float | None = Field(None, alias="sitting.figures.whole_records")
    fields: list[FieldScore] = Field(
        [], alias="sitting.figures.fields", description="Of JSON, from the worst."
    )
    baseline_score: float | None = Field(None, alias="baseline.score")
    parent_score: float | None = Field(
        None, alias="parent_sitting.score", description="On the same exam, unless it is the baseline."
    )
    answer_bytes: float | None = Field(None, alias="sitting.figures.answer_bytes", description="Their mean.")
    baseline_answer_bytes: float | None = Field(None, alias="baseline.figures.answer_bytes")
    guards: list[GuardingOut] = Field(alias="guardings", description="Further exams that it sat.")
    rival: str | None = Field(None, alias="baseline.label", description="What `verdict` is against.")
    verdict: str | None
    verdict_text: str
    teacher: str | None
    teacher_sitting: int | None = Field(alias="teacher_sitting_id")
    standing: Standing | None = Field(description="Beside its teacher.")
    declined: DeclineOut | None
    requested_at: datetime | None
    created_at: datetime

    @staticmethod
    def resolve_project(round: Round) -> str:
        return str(round.project)

    @staticmethod
    def resolve_search(round: Round) -> Round | None:
        return round if round.search.rates else None

    @staticmethod
    def resolve_teacher(round: Round) -> str | None:
        return str(round.teacher) or None

    @staticmethod
    def resolve_standing(round: Round) -> Standing | None:
        return round.standing if round.teacher else None

    @staticmethod
    def resolve_parent(round: Round) -> int | None:
        return round.continues or None

    @staticmethod
    def resolve_revision(round: Round) -> str | None:
        return round.revision or None

    @staticmethod
    def resolve_reason(round: Round) -> str | None:
        return round.status.reason or None

    @staticmethod
    def resolve_cause(round: Round) -> str | None:
        return round.status.cause or None

    @staticmethod
    def resolve_verdict(round: Round) -> str | None:
        return round.verdict or None


class SittingOut(Schema):
    id: int
    label: str
    student: str
    revision: str
    exam: ExamOut
    state: str = Field(alias="last_job.settled_state")
    reason: str = Field(alias="last_job.reason")
    score: float | None
    figures: Figures | None
    rows_per_second: float | None = Field(None, alias="job.summary.rows_per_second")
    peak_memory_mib: int | None = Field(None, alias="job.summary.peak_memory_mib")


class EntryOut(Schema):
    student: str
    adapter_of: int | None = Field(alias="adapter_round")
    present: bool
    state: str
    reason: str
    parameters: int | None = Field(alias="size")
    score: float | None = Field(None, alias="sitting.score")
    trained_score: float | None = Field(None, alias="trained.score")
    trained_bits_per_byte: float | None = Field(None, alias="trained.bits_per_byte")
    round: int | None = Field(alias="round_id")
    sitting: SittingOut | None


class TrialOut(Schema):
    id: int
    project: str
    url: str = Field(alias="get_absolute_url")
    state: str
    reason: str
    exam: ExamOut | None
    train_steps: int | None
    guard: str
    replaces_exam: int | None
    outcome: str = Field(description="Who ranks first, and by which figures. Empty until all have ended.")
    entries: list[EntryOut] = Field(description="The leaderboard, best first.")

    @staticmethod
    def resolve_project(trial: Trial) -> str:
        return str(trial.project)

    @staticmethod
    def resolve_entries(trial: Trial) -> list[Entry]:
        return trial.ranking


class PromotionOut(Schema):
    id: int
    round: int | None = Field(alias="round_id", description="What is live after it.")
    rollback: bool
    by: str = Field(alias="by.username")
    at: datetime
    reason: str
    overridden: bool
    evidence: dict[str, Any] | None


class ProjectOut(Schema):
    id: int
    name: str
    owner: str = Field(alias="owner.username")
    student: str
    system: str
    exam: ExamOut | None
    preference_exam: ExamOut | None
    guards: list[ExamOut]
    waiting_groups: int
    live: int | None = Field(None, alias="live.round_id", description="The round whose adapter is live.")
    score: float | None = Field(
        None, alias="live_sitting.score", description="Of the live adapter, on the present exam."
    )
    promotions: list[PromotionOut]
