"""An `exam` job in llama.cpp: the exported file itself answers, with its own tokenizer."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from nodeagent.engine.exams.questions import Question
from nodeagent.engine.exams.sitting import Sitting
from nodeagent.engine.export import llama_cpp, settings
from nodeagent.engine.export.llama_cpp import DeclinedError, Server
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.models import fetching
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.exporting import LLAMA_SERVER, MERGED_GGUF
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import Answer, ExamSpec

ON_CPU = ["--device", "none"]
LEAST_CONTEXT = 256
STRIDE = 24  # tokens that are generated before the answer's length is looked at again
GREEDY = {"temperature": 0, "samplers": ["top_k", "temperature"], "top_k": 1, "cache_prompt": True}
CERTAIN = 1e9  # a bias that makes a token the choice, and leaves the reported chances as they were


class FileRenderer(Renderer):
    """Writes prompts as training did, and lets the file turn them into tokens."""

    server: Server | None = None
    example = ""  # a text that the file splits otherwise than training did

    def encode(self, text: str) -> list[int]:
        trained = super().encode(text)
        if not self.server:
            return trained
        ids = self.server.tokenize(text)
        if ids != trained and not self.example:
            pairs = enumerate(zip(ids, trained, strict=False))
            first = next((index for index, (one, other) in pairs if one != other), len(trained) - 1)
            self.example = self.decode(trained[max(0, first - 2) : first + 4])
        return ids


def sit(job: Job, spec: ExamSpec) -> Result:
    llama_cpp.program(LLAMA_SERVER)
    folder, revision = fetching.locate(job, spec.student, weights=False)
    config = settings.read(folder)
    serving = partial(llama_cpp.serving, job.folder.inputs / MERGED_GGUF, tick=job.obey_stop, pulse=job.pulse)
    # A cache for the student's whole context can take many GiB, so a small server first measures the exam.
    job.phase("Reading the exam")
    with serving(LEAST_CONTEXT, ON_CPU) as server:
        sitting = read_exam(job, spec, folder, config, server)
    context = max((max(len(q), len(q.prompt) + sitting.room(q)) for q in sitting.questions), default=0)
    job.phase("Loading the file")
    with serving(max(context + 2, LEAST_CONTEXT), ON_CPU if job.task.device == "cpu" else []) as server:
        sitter = Sitter(sitting, server, config.vocab_size)
        return sitting.run(
            lambda questions: ([question] for question in questions),
            partial(map, sitter.answer),
            lambda: {"revision": revision, "versions": {"llama.cpp": llama_cpp.version()}},
        )


def read_exam(job: Job, spec: ExamSpec, folder: Path, config: Any, server: Server) -> Sitting:
    renderer = FileRenderer(folder, spec.habits, verbatim=True)
    renderer.server = server
    sitting = Sitting(job, spec, renderer, settings.context_length(config), config.vocab_size)
    renderer.server = None
    if renderer.example:
        job.log(
            f"llama.cpp splits some text into other tokens than training did, such as {renderer.example!r}."
        )
    return sitting


class Sitter:
    def __init__(self, sitting: Sitting, server: Server, vocabulary: int) -> None:
        self.sitting, self.server, self.vocabulary = sitting, server, vocabulary

    def answer(self, question: Question) -> Answer:
        answer = (
            self.sitting.cut(question, self._generate(question)) if question.prompt else question.unanswered()
        )
        for sequence in question.reference:
            answer.nats = (answer.nats or 0) + self._nats(question, sequence)
            answer.reference_tokens += int(sequence.trained.sum())
        return answer

    def _generate(self, question: Question) -> list[int]:
        ids: list[int] = []
        while (room := self.sitting.room(question) - len(ids)) > 0 and not self.sitting.too_long(ids):
            ids += self._continue(question.prompt + ids, min(room, STRIDE))
            if set(ids) & set(self.sitting.ends):
                break
        return ids

    def _continue(self, before: list[int], count: int) -> list[int]:
        end = self.sitting.renderer.end
        try:
            reply = self._complete(before, count, return_tokens=True)
        except DeclinedError:
            # It returns no text that is not whole UTF-8, but still says which token is likeliest.
            ids: list[int] = []
            while len(ids) < count and end not in ids:
                ids.append(self._choose(before + ids, end, 1)["top_logprobs"][0]["id"])
            return ids
        # llama.cpp also ends at tokens that it knows by name.
        return [*reply["tokens"][:-1], end] if reply["stop_type"] == "eos" else reply["tokens"]

    def _nats(self, question: Question, sequence: TokenSequence) -> float:
        """llama-server reports chances only for what it generates, so it is led there one token at a time."""
        ids = sequence.ids.tolist()
        nats = -sum(self._chance(ids[:at], ids[at]) for at in sequence.trained.nonzero()[0])
        if not math.isfinite(nats):
            detail = f"The file's numbers are not finite on exam row {question.row + 1}. Export it as F32."
            raise Ending(Result(outcome="failed", cause="non_finite", detail=detail))
        return nats

    def _chance(self, before: list[int], token: int) -> float:
        if "\ufffd" not in self.sitting.renderer.decode([token]):
            return logarithm(self._choose(before, token, 1))
        # Nothing is reported for a part of a character, except among the rivals of another token.
        for count in (256, self.vocabulary):
            rivals = self._choose(before, self.sitting.renderer.end, count)["top_logprobs"]
            if rival := next((each for each in rivals if each["id"] == token), None):
                return logarithm(rival)
        return math.nan

    def _choose(self, before: list[int], token: int, rivals: int) -> dict[str, Any]:
        reply = self._complete(before, 1, n_probs=rivals, logit_bias=[[token, CERTAIN]])
        return reply["completion_probabilities"][0]

    def _complete(self, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        self.sitting.job.pulse()
        return self.server.post("/completion", prompt=prompt, n_predict=count, **GREEDY, **options)


def logarithm(entry: dict[str, Any]) -> float:
    """The server works in float32, whose least chance is e⁻¹⁰⁴, and writes NaN as null."""
    return math.nan if entry["logprob"] is None else max(entry["logprob"], -104)
