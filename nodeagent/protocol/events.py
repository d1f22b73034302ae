"""What a job reports while it runs. Any event that has `text` is also a line of the log."""

import time
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from nodeagent.protocol.calls import Call

LOG_LINE_BYTES = 8 * 1024
ADVISED_AFTER = 32  # groups of sampled answers
CUT_NOTE = " [line cut]"
Storable = Annotated[str, AfterValidator(lambda text: text.replace("\0", "\ufffd"))]


def cut_line(text: str, limit: int = LOG_LINE_BYTES) -> str:
    """Makes any output storable: within the limit, and without NUL, which PostgreSQL refuses."""
    data = text.replace("\0", "").encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    return data[: limit - len(CUT_NOTE)].decode(errors="ignore") + CUT_NOTE


class BaseEvent(BaseModel):
    at: float = Field(default_factory=time.time, ge=0, lt=1e11)
    text: str = ""


class Log(BaseEvent):
    kind: Literal["log"] = "log"


class Activity(StrEnum):
    """The phases that the hub tells apart. Busy agents of earlier releases send these values too, so none
    may be reworded."""

    STARTING = "Starting"
    FETCHING_INPUTS = "Fetching the data"
    TRAINING = "Training"
    SAVING = "Saving the adapter"
    UPLOADING = "Uploading"
    UPLOADING_ADAPTER = "Uploading the adapter"
    UPLOADING_CHECKPOINT = "Uploading the checkpoint"
    ANSWERING = "Answering"
    AWAITING_QUESTION = "Waiting for a question"


class Phase(BaseEvent):
    kind: Literal["phase"] = "phase"
    name: str  # an `Activity`, or any words for a person
    done: int | None = None
    total: int | None = None
    unit: str = ""


class Loaded(BaseEvent):
    kind: Literal["loaded"] = "loaded"
    revision: str
    parameters: int
    family: str = ""  # the student's `model_type`


class Span(BaseModel):
    text: str
    trained: bool


class Preview(BaseEvent):
    """What the model sees: a few rows through the student's template, and what fitting them cost."""

    kind: Literal["preview"] = "preview"
    samples: list[list[Span]]
    rows: int
    shortened: int
    dropped: int
    tokens: int
    trained_tokens: int


class Step(BaseEvent):
    """A number that is not finite travels as null."""

    kind: Literal["step"] = "step"
    step: int
    steps: int
    loss: float | None
    epoch: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    tokens_per_second: float | None = None
    peak_memory_mib: int | None = None
    seconds_left: float | None = None
    # Of the objectives that have them.
    margin: float | None = None  # between the better answers' rewards and the worse ones'
    reward: float | None = None  # the scorer's mean, or what the better answers have gained, times beta
    distance: float | None = None  # from the reference, in nats for each token
    groups: int | None = None  # of sampled answers, so far
    skipped: int | None = None  # of those, since all their rewards were equal
    solved: int | None = None  # and of those, since all were right

    @property
    def advice(self) -> str:
        return skipping_advice(self.groups or 0, self.skipped or 0, self.solved or 0) * (
            (self.groups or 0) >= ADVISED_AFTER
        )


def skipping_advice(groups: int, skipped: int, solved: int) -> str:
    """Nothing, unless nearly all groups were skipped."""
    if skipped < 0.9 * groups:
        return ""
    found = f"{skipped:,} of {groups:,} groups of answers taught nothing"
    if 2 * solved > skipped:
        return f"{found}, most because every answer was right already. Bring harder prompts."
    return (
        f"{found}, because no answer was better than another. Train on examples first (--objective sft), "
        "and continue from that round (--from)."
    )


class Sample(BaseModel):
    text: Storable
    reward: float


class Samples(BaseEvent):
    """One prompt of a step, with the answers that were sampled for it."""

    kind: Literal["samples"] = "samples"
    step: int
    prompt: Storable
    reference: Storable
    answers: list[Sample]


class Validation(BaseEvent):
    kind: Literal["validation"] = "validation"
    step: int
    loss: float | None
    best_step: int | None = None
    best_loss: float | None = None


class Chance(BaseModel):
    """In OpenAI's shape."""

    token: str
    bytes: list[int]
    logprob: float = Field(allow_inf_nan=False)


class TokenChance(Chance):
    top_logprobs: list[Chance] = []


class Piece(BaseEvent):
    """More of the answer to a question in a chat. The first comes once the question is accepted, and the
    last of each of its answers has `finish`. A failure ends them all."""

    kind: Literal["piece"] = "piece"
    question: str = Field(pattern="^[0-9a-f]{32}$")
    content: Storable = ""
    reasoning: Storable = ""
    calls: list[Call] | None = None  # none from an agent of format 1, which leaves them in `content`
    index: int = Field(0, ge=0)  # which of the question's answers
    logprobs: list[TokenChance] = []
    confidence: float | None = Field(None, ge=0, le=1)
    # After "elsewhere", another job may well answer.
    finish: Literal["", "stop", "length", "too_long", "refused", "failed", "elsewhere"] = ""
    error: Storable = ""  # a sentence, for the last four
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, how many an earlier question had computed
    tokens: int = 0


Event = Annotated[
    Log | Phase | Loaded | Preview | Step | Samples | Validation | Piece, Field(discriminator="kind")
]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)
