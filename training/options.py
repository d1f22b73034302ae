"""What an owner may choose for a round or a trial. The API, the forms and the stored round share these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from nodeagent.protocol.specs import Recipe

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Name = Annotated[str, Field(max_length=300, pattern=r"^[^\x00-\x1f]*$")]
Money = Annotated[float, Field(gt=0, le=1e9)]
Hours = Annotated[float, Field(gt=0, le=24 * 365)]
Price = Annotated[float, Field(ge=0, le=1e6)]
Prose = Annotated[Text, Field(max_length=200_000)]
MOST_RATES = 16


class Options(Recipe):
    """How a round trains, and where."""

    validation_rows: int | None = Field(None, ge=0, le=100_000)
    search: int | None = Field(
        None, ge=2, le=MOST_RATES, description="Try so many rates around `lr`, and finish with the best."
    )
    no_exam: bool = False
    checkpoint_every: float = Field(300, ge=0, le=86_400, description="In seconds.")
    hours: Hours | None = Field(None, description="Of time on machines; waiting does not count.")
    fit: bool = False
    machine: Name = ""
    gpu_memory: int | None = Field(None, ge=1, lt=2**31, description="In MiB.")
    allow_cpu: bool = False
    gpus: int = Field(1, ge=1, le=64, description="In one machine.")
    no_gguf: bool = False
    launch: Name = Field("", description="`modal` or `kaggle`, where the hub starts a machine; `modal:A10`.")
    max_cost: Money | None = Field(None, description="Over all its attempts and sittings.")

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.model_dump(include=set(Recipe.model_fields)))


class Judging(BaseModel):
    judge: Name = Field("", description="The model that marks the answers. It implies the scorer `judge`.")
    rubric: Prose = ""


class Material(Judging):
    model_config = ConfigDict(extra="forbid")

    project: Name
    datasets: list[int] = []
    system: Text | None = Field(None, max_length=200_000, description="The project's own, if left out.")
    exam: int | None = Field(None, description="A dataset that becomes the project's exam.")
    exam_rows: int | None = Field(None, ge=1, le=100_000)
    scorer: Literal["", "exact", "json", "tool_call", "number", "chrf", "bits", "loss", "judge"] = ""


class Teaching(BaseModel):
    teacher: Name = Field("", description="`endpoint:NAME`, a student, `round:ID` or `live`.")
    instruction: Prose = Field("", description="For the teacher alone. The student never sees it.")
    choices: Prose | list[Name] = Field("", description="The classes. As text, one to a line.")
    json_schema: Prose | dict[str, Any] = ""


class NewLabelling(Teaching):
    model_config = ConfigDict(extra="forbid")

    max_cost: Money | None = None
    preview: bool = Field(False, description="Stop after ten rows. A Resume does the rest.")


class NewRound(Material, Teaching, Options):
    margin: float | None = Field(None, gt=0, lt=1, description="How far below the teacher is fine; 0.05.")
    name: Name = Field("", max_length=100)
    notes: Text = Field("", max_length=20_000)
    config: Text = Field(
        "", max_length=8_000_000, description="As `rounds config` prints it. Other fields outrank it."
    )
    student: Name = ""
    revision: Name = Field("", max_length=64)
    parent: int | Literal["live"] | None = Field(None, description="The round whose adapter this continues.")
    key: Name = Field(
        "", max_length=200, description="A second request with this key returns the same round."
    )


class NewTrial(Material):
    students: list[Name] = Field(
        min_length=1, max_length=20, description="Students, `round:ID`, `live` or `endpoint:NAME`."
    )
    train_steps: int | None = Field(None, ge=1, le=100_000)
    guard: Name = Field("", description="Sit this guard, and leave the project's exam as it is.")


class NewGuard(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dataset: int
    scorer: Literal["", "exact", "json", "tool_call", "number", "chrf", "bits", "loss"] = ""


class Naming(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    name: Name = Field("", max_length=100)
    notes: Text = Field("", max_length=20_000)


class Sharing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user: Name = Field(min_length=1)
    role: Literal["viewer", "editor", "none"]
    requests: bool | None = Field(
        None, description="Whether they see those too. Unchanged if left out; at first, no."
    )


class NewEndpoint(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    url: Text = Field(max_length=500)
    model: Name = Field(min_length=1, max_length=200)
    key: str = Field("", max_length=4000, description="If empty, one of the same name and URL keeps its own.")
    price_in: Price | None = Field(None, description="For a million tokens.")
    price_out: Price | None = None


class Holding(BaseModel):
    model_config = ConfigDict(extra="forbid")

    choices: Prose | list[Name] = Field("", description="The classes. As text, one to a line.")
    json_schema: Prose | dict[str, Any] = ""
    off: bool = False


class NewServing(BaseModel):
    """What is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    on: bool = True
    machines: list[Name] = Field([], max_length=16, description="One replica on each.")
    replicas: int = Field(1, ge=1, le=16, description="On any of your machines, where none is named.")
    gives_way: bool = Field(False, description="To work that does not fit in memory beside it.")
    accept_shared: bool = Field(False, description="The owner of a shared machine may read the traffic.")
    teacher: Name = Field("", description="`endpoint:NAME`, or empty for none.")
    route: Literal["student", "teacher", "shadow", "sure"] = "student"
    max_error: float = Field(0.02, ge=0.0001, le=0.5, description="A share of all requests.")
    check_share: float = Field(0.05, ge=0.001, le=1, description="Of requests under `sure` that go to both.")
    daily_cap: Money | None = Field(None, description="On what the teacher costs.")
    fallback: Literal["error", "unsure"] = Field("error", description="When the teacher is capped or down.")
    keep_days: int = Field(0, ge=0, le=3650, description="With 0, no request is kept.")
    masks: bool = Field(False, description="E-mail addresses and phone numbers, in what is kept.")


class NewSchedule(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cron: Name = Field("", max_length=200, description="Five fields, in the hub's time zone.")
    min_rows: int = Field(100, ge=1, le=10**7, description="New labels, without which it does not run.")
    student: Name = ""
    epochs: float | None = Field(None, gt=0, le=10_000)
    max_steps: int | None = Field(None, ge=1, le=100_000_000)
    lr: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_cost: Money | None = Field(None, description="For each round.")
    hours: Hours | None = None
    launch: Name = ""
    now: bool = Field(False, description="Run once now, too.")
    off: bool = False


class Feedback(BaseModel):
    good: bool | None = Field(None, strict=True)
    correction: Prose | dict[str, Any] = Field("", description="A text, or an assistant's message.")


class NewAppToken(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name = Field(min_length=1, max_length=100)
    per_minute: int = Field(600, ge=1, le=1_000_000, description="The most requests.")
