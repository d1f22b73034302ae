"""A request in OpenAI's shape, as a question for a chat job."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from machines.files import store
from nodeagent.protocol import shapes
from nodeagent.protocol.chat import Question, Sampling
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import with_system
from nodeagent.protocol.shapes import Shape
from training.chat import jobs
from training.chat.finding import MOST_QUESTION_BYTES
from training.chat.names import ChatModel
from training.readers.conversations import Row, messages_of, tools_of
from training.readers.limits import Limits
from training.readers.records import BadRow, Notes
from training.requests.keeping import system_of

M = TypeVar("M", bound=BaseModel)
Penalty = Annotated[float, Field(ge=-2, le=2)]
Tokens = Annotated[int, Field(ge=1, lt=2**31)]
# Fields that would change the answer, with the values that leave it as it is. Others are ignored.
UNSUPPORTED: dict[str, list[object]] = {
    "logit_bias": [{}],
    "modalities": [["text"]],
    "functions": [[]],
}


class Invalid(Refusal):
    def __init__(self, param: str | None, sentence: str) -> None:
        super().__init__(f"{param}: {sentence}" if param else sentence)
        self.param = param


class StreamOptions(BaseModel):
    include_usage: bool = False


class NamedSchema(BaseModel):
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @property
    def shape(self) -> Shape:
        if self.type != "json_schema":
            return Shape(json_schema=shapes.ANY_OBJECT * (self.type == "json_object"))
        if not self.json_schema:
            raise Invalid("response_format", "The type json_schema needs the field json_schema.")
        schema = json.dumps(self.json_schema.content or {"type": "object"}, ensure_ascii=False)
        require_usable("response_format", schema)
        return Shape(json_schema=schema)


def require_usable(param: str, schema: str) -> None:
    try:
        shapes.require_usable(schema)
    except Refusal as refusal:
        raise Invalid(param, str(refusal)) from None


class Head(BaseModel):
    """All that the hub reads of a request that only its teacher answers."""

    model: str = Field(max_length=300, pattern=r"^[^\x00-\x1f]+$")
    stream: bool | None = None
    store: bool | None = None


class Request(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=10_000)
    tools: list[dict[str, Any]] = Field([], max_length=1000)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    n: int = Field(1, ge=1, le=16)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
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

    def question(self, model: ChatModel) -> Question:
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
        if self.top_logprobs and not self.logprobs:
            raise Invalid("top_logprobs", "It needs `logprobs` to be true.")
        round = model.round
        if round.form.left_out and len(messages) > 1 and system_of(messages) == round.form.left_out:
            messages = messages[1:]
        question = Question(
            adapter="" if model.bare else jobs.adapter_name(round),
            method=round.method,
            precision=round.precision,
            thinking=round.options.thinking,
            messages=messages if messages[0]["role"] == "system" else with_system(messages, round.system),
            tools=tools,
            must_call=self._must_call([tool["function"]["name"] for tool in tools]),
            sampling=sampling,
            strict=self._strict(tools),
            parallel_calls=self.parallel_tool_calls,
            shape=self.response_format.shape or (Shape() if tools else round.project.shape),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            streamed=self.stream,
        )
        try:  # a call's arguments were a string until now, and the job must be able to read them
            text = question.model_dump_json()
            store.require_within(len(text.encode()), MOST_QUESTION_BYTES, "A conversation")
            return Question.model_validate_json(text)
        except ValueError:
            raise Invalid(None, "A tool or a call is nested too deeply, or is not Unicode text.") from None

    def _strict(self, tools: list[dict[str, Any]]) -> list[str]:
        functions = (tool.get("function") for tool in self.tools)
        names = [each.get("name") for each in functions if isinstance(each, dict) and each.get("strict")]
        for tool in tools:
            if not isinstance(tool["function"].get("parameters") or {}, dict):
                raise Invalid("tools", "A function's parameters are a JSON schema, which is an object.")
            if tool["function"]["name"] in names:
                require_usable("tools", shapes.arguments_of(tool))
        return [name for tool in tools if (name := tool["function"]["name"]) in names]

    def _must_call(self, names: list[str]) -> str | None:
        if self.tool_choice in ("auto", "none"):
            return None
        if self.tool_choice == "required" and names:
            return ""
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        if not isinstance(function, dict) or function.get("name") not in names:
            raise Invalid("tool_choice", "It must name a function that is among `tools`.")
        return function["name"]


def document(body: bytes) -> dict[str, Any]:
    try:
        if isinstance(found := from_json(body), dict):
            return found
    except ValueError as error:
        raise Invalid(None, f"The body is not JSON: {error}.") from None
    raise Invalid(None, "The body must be a JSON object.")


def parse(shape: type[M], fields: dict[str, Any]) -> M:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Invalid(str(problem["loc"][0]) if problem["loc"] else None, f"{problem['msg']}.") from None
