"""What a `chat` job is asked for. Adapters are inputs that it gains while it runs. Questions come over the
machine's socket, or as inputs too if the job has no wire. Answers are `Piece`s, and go back the same way."""

from typing import Any, Literal

from pydantic import BaseModel

from nodeagent.protocol.shapes import Shape
from nodeagent.protocol.specs import Method, Precision, Student

# How the names of its inputs begin. A question's id follows, or an adapter's hash.
QUESTION = "question-"
GONE = "gone-"  # empty: nobody waits for that answer any longer
WEIGHTS = "adapter-"
WINDOW = 64  # pieces of one question that may be unread, after which its answers wait


class Sampling(BaseModel):
    max_tokens: int = 1024
    temperature: float = 0
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    stop: list[str] = []


class Question(BaseModel):
    adapter: str = ""  # the name of an earlier input; without one, the bare student answers
    method: Method = "lora"  # of the round
    precision: Precision = "auto"
    thinking: bool = False  # of the bare student; an adapter has its own habits
    messages: list[Any]  # each a `rows.Message`
    tools: list[dict[str, Any]] = []
    must_call: str | None = None  # the name of a tool, or "" for any
    sampling: Sampling = Sampling()
    strict: list[str] = []  # the tools whose arguments must fit, even where a call is not demanded
    parallel_calls: bool = True
    shape: Shape = Shape()
    n: int = 1
    logprobs: int | None = None  # how many rivals each token comes with
    streamed: bool = True  # otherwise an answer may come in one piece


class ChatSpec(BaseModel):
    kind: Literal["chat"] = "chat"
    student: Student
    method: Method = "lora"  # or "qlora", which has the student in four bits
    idle_seconds: float = 300
    parting_seconds: float = 10  # for the answers under way, when it gives way to other work
    direct: bool = (
        False  # questions come over the socket; an agent that lacks this still serves a job without
    )
    warm: Question | None = None  # it answers this first, unheard, and so has loaded before anyone asks
