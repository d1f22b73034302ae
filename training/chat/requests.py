"""A request in OpenAI's shape, as a question for a chat job."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from nodeagent.protocol.chat import Question, Sampling
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import with_system
from training.readers.conversations import Row, messages_of, tools_of
from training.readers.limits import Limits
from training.readers.records import BadRow, Notes

Penalty = Annotated[float, Field(ge=-2, le=2)]
Tokens = Annotated[int, Field(ge=1, lt=2**31)]
# Fields that would change the answer, with the values that leave it as it is. Others are ignored.
UNSUPPORTED: dict[str, list[object]] = {
    "n": [1],
    "logprobs": [False],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "functions": [[]],
}


class Invalid(Refusal):
    def __init__(self, param: str | None, sentence: str) -> None:
        super().__init__(f"{param}: {sentence}" if param else sentence)
        self.param = param


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    model: str = Field(max_length=300, pattern=r"^[^\x00-\x1f]+$")
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=10_000)
    tools: list[dict[str, Any]] = Field([], max_length=1000)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Tokens = Sampling().max_tokens
    max_completion_tokens: Tokens | None = None
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=16)

    @model_validator(mode="before")
    @classmethod
    def given(cls, fields: Any) -> Any:
        """Null stands for a field that is left out."""
        if not isinstance(fields, dict):
            return fields
        for name, harmless in UNSUPPORTED.items():
            if fields.get(name) not in [None, *harmless]:
                raise Invalid(name, "The hub does not support this. Leave it out.")
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def one_or_more(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def question(self, system: str) -> Question:
        """Turns and tools are read as a dataset's are, so that the model sees them as it did in training."""
        row, param = Row(1, Notes(), Limits()), "messages"
        try:
            messages = messages_of(self.messages, row)
            param = "tools"
            tools = tools_of(self.tools, row) if self.offers_tools else []
        except BadRow as reason:
            raise Invalid(param, f"This cannot be used: {reason}.") from None
        sampling = Sampling(**self.model_dump(include=set(Sampling.model_fields)))
        sampling.max_tokens = self.max_completion_tokens or self.max_tokens
        question = Question(
            messages=messages if messages[0]["role"] == "system" else with_system(messages, system),
            tools=tools,
            must_call=self._must_call([tool["function"]["name"] for tool in tools]),
            sampling=sampling,
        )
        try:  # a call's arguments were a string until now, and the job must be able to read them
            return Question.model_validate_json(question.model_dump_json())
        except ValueError:
            raise Invalid(None, "A tool or a call is nested too deeply, or is not Unicode text.") from None

    def _must_call(self, names: list[str]) -> str | None:
        if self.tool_choice in ("auto", "none"):
            return None
        if self.tool_choice == "required" and names:
            return ""
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        if not isinstance(function, dict) or function.get("name") not in names:
            raise Invalid("tool_choice", "It must name a function that is among `tools`.")
        return function["name"]


def parse(body: bytes) -> Request:
    try:
        return Request.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Invalid(str(problem["loc"][0]) if problem["loc"] else None, f"{problem['msg']}.") from None
