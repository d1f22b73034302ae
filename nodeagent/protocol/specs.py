"""What each kind of job is asked to do. The hub writes these, and the engine reads them."""

import math
from typing import Literal

from pydantic import BaseModel, Field

from nodeagent.protocol.calls import Call
from nodeagent.protocol.habits import Habits
from nodeagent.protocol.shapes import Shape

# Names of input and output files.
TRAIN_ROWS = "train.jsonl"
VALIDATION_ROWS = "validation.jsonl"
EXAM_ROWS = "exam.jsonl"
ANSWERS = "answers.jsonl"
ADAPTER = "adapter.tar.gz"
PAUSED = "paused.safetensors"  # a checkpoint that one job leaves, and another goes on from

Method = Literal["lora", "qlora", "full", "scratch"]
Objective = Literal["sft", "dpo", "kto", "reward"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Arithmetic = Literal["torch", "onednn"]  # who multiplies matrices
Runtime = Literal["transformers", "llama.cpp"]
WHOLE_MODEL = ("full", "scratch")  # the methods whose ADAPTER holds a model folder
SHOWN_REASONING = 2000  # bytes of each answer in a sitting
COMPARING = ("dpo", "kto")
DEFAULT_EPOCHS, ENOUGH_STEPS = 3, 60
DEFAULT_LR = {"full": 3e-5, "scratch": 6e-4}  # LoRA's goes by the student's size


class Student(BaseModel):
    id: str
    revision: str = ""  # a commit, or a folder's hash; empty until the hub or a machine has pinned it

    @property
    def is_folder(self) -> bool:
        return self.id.startswith(("/", "~"))


class Recipe(BaseModel):
    """All that decides the adapter, besides the student and the data."""

    epochs: float | None = Field(None, gt=0, le=10_000)
    max_steps: int | None = Field(None, ge=1, le=100_000_000)
    batch_size: int = Field(16, ge=1, le=65_536)
    lr: float = Field(2e-4, gt=0, allow_inf_nan=False)
    rank: int = Field(16, ge=1, le=1024)
    max_length: int = Field(2048, ge=8, le=1_048_576)
    seed: int = Field(0, ge=0, lt=2**32)
    method: Method = "lora"
    precision: Precision = "auto"
    thinking: bool = False
    # With no length given and with validation rows, it trains until their loss has stopped falling.
    early_stop: bool = False
    objective: Objective = "sft"
    beta: float = Field(0.1, gt=0, le=10)  # of dpo and kto: more keeps them closer to the reference
    samples: int = Field(8, ge=2, le=256)  # answers to each prompt, for a reward

    def steps(self, examples: int) -> int:
        """Only examples gain from many epochs. The other objectives take one, or more to fill 60 steps."""
        epoch = math.ceil(examples / self.batch_size)
        if self.epochs:
            steps = math.ceil(
                self.epochs * epoch * (1 - 1e-12)
            )  # in floating point, 1.1 * 50 is more than 55
            return min(steps, self.max_steps or steps)
        usual = DEFAULT_EPOCHS * epoch
        return self.max_steps or (usual if self.objective == "sft" else max(epoch, min(usual, ENOUGH_STEPS)))


class TrainSpec(BaseModel):
    kind: Literal["train"] = "train"
    student: Student
    system: str = ""
    recipe: Recipe = Recipe()
    checkpoint_every: float = 300
    fit: bool = False
    exam_rows: int = 0  # with `fit`, time is left over for sitting these
    # After this step, or its last, the job validates and is done, with PAUSED in place of an adapter.
    pause_at: int | None = Field(None, ge=1)
    # What rewards a sampled answer, and the most bytes that one may have.
    scorer: str = ""
    answer_limit: int = 0


class ExamSpec(BaseModel):
    kind: Literal["exam"] = "exam"
    student: Student
    system: str = ""
    # In bytes, since a limit in tokens would be a different exam for each tokenizer.
    answer_limit: int
    checkpoint_every: float = 30
    runtime: Runtime = (
        "transformers"  # llama.cpp sits an exported file, and needs only the student's template
    )
    method: Method = "lora"  # of the round; the student of a QLoRA round fits its card only in four bits
    precision: Precision = "auto"
    thinking: bool = False  # of a bare student; an adapter has its own habits
    habits: Habits | None = None  # those of an exported file, if its adapter had any
    shape: Shape = Shape()  # that every answer is held to


class Answer(BaseModel):
    """One line of a sitting's output."""

    row: int
    text: str = ""  # without the reasoning
    reasoning: str = ""  # its beginning, for people to read
    calls: list[Call] | None = None  # none in format 1, whose calls are only in the text
    broken_call: bool = False  # one was begun, and cannot be read
    stopped: bool = True  # false when the answer limit cut it off
    tokens: int = 0
    # The first reference's negative log-probability, and its length in tokens.
    nats: float | None = None
    reference_tokens: int = 0
    rejected_nats: float | None = None  # the same for a row's worse answer
    confidence: float | None = Field(None, ge=0, le=1)  # the probability that the model gave to its answer
