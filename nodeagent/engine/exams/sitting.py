"""What every sitting does, whichever runtime answers: its progress and its checkpoints."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from nodeagent.engine.exams.questions import Examiner, Question
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.tokens.examples import Encoder
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Activity
from nodeagent.protocol.messages import Result
from nodeagent.protocol.rows import load_lines
from nodeagent.protocol.specs import ANSWERS, EXAM_ROWS, Answer, ExamSpec
from nodeagent.protocol.units import many


class Sitting(Examiner):
    def __init__(self, job: Job, spec: ExamSpec, renderer: Renderer, context: int, vocabulary: int) -> None:
        self.job, self.spec = job, spec
        self._answers: dict[int, Answer] = {}
        encoder = Encoder(renderer, spec.system, context, vocabulary)
        with (job.folder.inputs / EXAM_ROWS).open("rb") as file:
            super().__init__(load_lines(file), encoder, spec.answer_limit, job.log)
        if self._refused and len(self._refused) == len(self.questions):
            raise Refusal(self._refused[0])
        encoder.require_known([each for question in self.questions for each in question.reference])
        for note in encoder.notes("exam rows"):
            job.log(note)

    def run(
        self,
        groups: Callable[[list[Question]], Iterable[list[Question]]],
        answer: Callable[[list[Question]], Iterable[Answer]],
        summary: Callable[[], dict[str, Any]] = dict,
    ) -> Result:
        """Answers what no earlier attempt has. Between groups, it saves and obeys a request to stop."""
        job, answers = self.job, self._answers
        answers |= self._saved_answers()
        job.phase(Activity.ANSWERING, len(answers), len(self.questions), "rows")
        waiting = [question for question in self.questions if question.row not in answers]
        began = time.monotonic()
        for group in groups(waiting):
            self.pulse()
            if answers and job.checkpoint_due():
                job.save_checkpoint(len(answers), dump(answers))
            answers |= {each.row: each for each in answer(group)}
            job.phase(Activity.ANSWERING, len(answers), len(self.questions), "rows")
        seconds = time.monotonic() - began

        job.write(job.folder.outputs / ANSWERS, dump(answers))
        job.log(f"Answered {many(len(waiting), 'row')} in {seconds:.1f} s.")
        rate = {"rows_per_second": len(waiting) / seconds if waiting else None}
        return Result(outcome="done", outputs=[ANSWERS], summary=rate | summary())

    def pulse(self) -> None:
        """Shows life within a group. A group can take minutes, so a request to stop gives it up."""
        self.job.pulse()
        if cause := self.job.stop_cause():
            if self._answers:
                self.job.save_checkpoint(len(self._answers), dump(self._answers))
            raise Ending(Result(outcome="snapshot", cause=cause))

    def _saved_answers(self) -> dict[int, Answer]:
        """A sitting's checkpoint is its answers so far."""
        if not (steps := self.job.folder.saved_steps()):
            return {}
        lines = self.job.folder.checkpoint(steps[-1]).read_bytes().splitlines()
        try:
            answers = {answer.row: answer for answer in map(Answer.model_validate_json, lines)}
        except ValueError as error:
            raise self.job.damaged_checkpoint(steps[-1]) from error
        self.job.log(f"Continuing after {len(answers):,} answers.")
        return answers


def dump(answers: dict[int, Answer]) -> bytes:
    return b"".join(answers[row].model_dump_json().encode() + b"\n" for row in sorted(answers))
