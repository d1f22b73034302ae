"""What an owner's own script and the hub say to each other, besides what any machine says of an attempt."""

from typing import Annotated

from pydantic import BaseModel, Field

from nodeagent.protocol.events import Event
from nodeagent.protocol.messages import OwnerCause
from nodeagent.protocol.specs import Student

Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Script(BaseModel):
    """One call of `train()`. Saying this again finds the same attempt."""

    project: str = Field(max_length=300, pattern=r"^[^\x00-\x1f]*$")
    key: Id  # stands for the round, and travels in the script's checkpoints
    run: Id  # stands for the attempt; a later one sorts after an earlier one
    hostname: str = ""
    student: Student
    parameters: int | None = Field(None, ge=0, lt=2**63)
    system: str = Field("", max_length=200_000, pattern=r"^[^\x00]*$")
    recipe: dict[str, int | float | str] = Field(
        {}, max_length=20
    )  # those fields of a `Recipe` that it knows
    finished: bool = False


class Welcome(BaseModel):
    round: int
    path: str  # of the round's page
    attempt: int
    token: str = Field(repr=False)  # a machine's, which reaches this attempt alone


class Progress(BaseModel):
    """Even with no events, it renews the lease."""

    first: int = Field(ge=1)
    events: list[Event] = Field(max_length=10_000)


class Receipt(BaseModel):
    stored: int
    stop: OwnerCause | None = None


class Material(BaseModel):
    """Datasets on the hub: those that the script trains on, and one to be the project's exam."""

    datasets: list[int] = Field([], max_length=100)
    exam: int | None = None
