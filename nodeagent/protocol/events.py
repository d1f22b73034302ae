"""What a job reports while it runs. Any event that has `text` is also a line of the log."""

import time
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from nodeagent.protocol.calls import Call

LOG_LINE_BYTES = 8 * 1024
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


Event = Annotated[Log | Phase | Loaded | Preview | Step | Validation | Piece, Field(discriminator="kind")]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)
