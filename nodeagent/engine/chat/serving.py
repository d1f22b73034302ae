"""The loop of a chat job. Each model's open answers are one running batch, and the models take turns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nodeagent.engine import memory
from nodeagent.engine.chat.answers import Answer, Prompt, TooLong
from nodeagent.engine.chat.desks import Folder, Wire
from nodeagent.engine.chat.speakers import Speaker, Speakers
from nodeagent.engine.decoding.grammars import Grammars
from nodeagent.engine.job import Job, ran_out
from nodeagent.engine.models import fetching, students
from nodeagent.engine.tokens import rendering
from nodeagent.protocol import adapter
from nodeagent.protocol.chat import WINDOW, ChatSpec, Question
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Activity, Piece
from nodeagent.protocol.messages import Ask, Result

AT_ONCE = 64
LOOK_SECONDS = 0.05
PULSE_SECONDS = 0.5
WARMING = "0" * 32  # the key of the spec's own question
OUT_OF_MEMORY = "The machine ran out of memory. Shorten the conversation, or use a larger machine."


def serve(job: Job, spec: ChatSpec) -> Result:
    folder, revision = fetching.locate(job, spec.student)
    renderer = rendering.for_student(folder, verbatim=True)
    if not renderer.has_tokenizer:
        raise Refusal("The student has no tokenizer, so it cannot chat.")
    chat = Chat(job, renderer, Speakers(job, spec, folder, revision))
    if spec.warm:
        chat.waiting[WARMING] = spec.warm
    busy_at = time.monotonic()
    while not (cause := job.stop_cause()):
        if chat.step():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= spec.idle_seconds:
            job.log(f"Nothing has been asked for {spec.idle_seconds:g} s, so the student is unloaded.")
            return Result(outcome="done")
    chat.part(spec.parting_seconds if cause in ("displaced", "requested", "pause") else 0, cause)
    return Result(outcome="snapshot", cause=cause)


@dataclass
class Open:
    speaker: Speaker
    answers: list[Answer]  # that have not finished
    sent: int = 0  # pieces
    read: int = 0


class Chat:
    def __init__(self, job: Job, renderer: rendering.Renderer, speakers: Speakers) -> None:
        self.job, self.renderer, self.speakers = job, renderer, speakers
        self.desk = Folder(job) if job.task.wire is None else Wire(job.task.wire)
        self.parts: dict[str, str] = {}
        self.waiting: dict[str, Question] = {}
        self.open: dict[str, Open] = {}
        self.grammars: dict[tuple[str, bool], Grammars] = {}
        self.moved, self.pulsed_at = True, 0.0

    def step(self) -> bool:
        """Takes up new questions, and takes each open answer a step further. False if nobody is asking."""
        self._hear()
        busy = bool(self.waiting or self.open)
        for key, question in list(self.waiting.items()):
            if (self.job.folder.inputs / question.adapter).exists() and not self._take(key, question):
                break
        self._turns()
        return busy

    def part(self, seconds: float, cause: str) -> None:
        """A question that was not taken up is left for the hub to ask elsewhere."""
        why = "gave way to queued work" if cause == "displaced" else f"was stopped ({cause})"
        until = time.monotonic() + seconds
        while True:
            self._hear()
            for key in list(self.waiting) if self.desk.paced else ():
                self._end(Piece(question=key, finish="elsewhere", error=f"The chat {why}."))
            if not self.open or time.monotonic() >= until:
                break
            self._turns()
        for key in list(self.open):
            finish = "elsewhere" if self.desk.paced else "failed"
            self._end(Piece(question=key, finish=finish, error=f"The chat {why} in mid-answer."))

    def _hear(self) -> None:
        for ask in self.desk.arrivals(0 if self.moved else LOOK_SECONDS):
            if ask.gone:
                self._leave(ask)
            elif ask.read and ask.key in self.open:
                self.open[ask.key].read = ask.read
            elif ask.part:
                self.parts[ask.key] = self.parts.get(ask.key, "") + ask.part
            if ask.last:
                self.waiting[ask.key] = Question.model_validate_json(self.parts.pop(ask.key))

    def _leave(self, ask: Ask) -> None:
        for key in [ask.key] if ask.key else {*self.parts, *self.waiting, *self.open} - {WARMING}:
            if key in self.open and not self.desk.paced:
                tokens = len(self.open[key].answers[0].row.ids)
                self.desk.send(Piece(question=key, finish="stop", tokens=tokens))
            self._close(key)

    def _take(self, key: str, question: Question) -> bool:
        """False if this question, and so those after it, must wait."""
        rows = sum(len(each.answers) for each in self.open.values())
        with self._guarding(key):
            if rows >= AT_ONCE or (rows and self.speakers.must_load(question)):
                return False
            if not (speaker := self.speakers.get(question)).decoder.has_room():
                return False
            prompt = Prompt(
                key, question, self._grammars(question, speaker), students.context_length(speaker.model)
            )
            self.open[key] = Open(speaker, [Answer(prompt, index) for index in range(question.n)])
            for answer in self.open[key].answers:
                speaker.decoder.add(answer.row)
            del self.waiting[key]
            if self.job.phase_name != Activity.ANSWERING:
                self.job.phase(Activity.ANSWERING)
            if question.streamed:
                self._send(Piece(question=key, calls=[]))
        return True

    def _grammars(self, question: Question, speaker: Speaker) -> Grammars:
        if (key := (question.adapter, question.thinking)) not in self.grammars:
            habits = adapter.habits(self.job.folder.inputs / question.adapter) if question.adapter else None
            habits = habits or self.renderer.find(question.thinking, verbatim=bool(question.adapter))
            size = speaker.model.get_input_embeddings().num_embeddings
            self.grammars[key] = Grammars(self.renderer.having(habits), size)
        return self.grammars[key]

    def _turns(self) -> None:
        moving = set()
        for each in self.open.values():
            for answer in each.answers:
                answer.row.paused = self.desk.paced and each.sent - each.read >= WINDOW
                moving |= set() if answer.row.paused else {each.speaker}
        self.moved = bool(moving)
        for speaker in moving:
            self._turn(speaker)
        for key in list(self.open):
            with self._guarding(key):
                self._tell(key)
        # Until the first pulse, the agent ends a job at once when it is asked to stop.
        if self.grammars and time.monotonic() - self.pulsed_at >= PULSE_SECONDS:
            self.pulsed_at = time.monotonic()
            self.job.pulse()

    def _turn(self, speaker: Speaker) -> None:
        """When memory runs out, the longest conversation gives way, and the others go on."""
        try:
            with speaker:
                speaker.decoder.step()
            return
        except (RuntimeError, MemoryError) as error:
            if not ran_out(error):
                raise
        own = {key: each.answers[0].row for key, each in self.open.items() if each.speaker is speaker}
        longest = max(own, key=lambda key: len(own[key].prompt) + len(own[key].ids))
        self._end(Piece(question=longest, finish="failed", error=OUT_OF_MEMORY))
        self.speakers.forget(speaker)
        memory.release()

    def _tell(self, key: str) -> None:
        asked = self.open[key]
        for answer in list(asked.answers):
            if answer.tries_again():
                asked.speaker.decoder.add(answer.row)
            elif piece := answer.news():
                self._send(piece)
                if piece.finish:
                    asked.answers.remove(answer)
        if not asked.answers:
            del self.open[key]

    @contextmanager
    def _guarding(self, key: str) -> Iterator[None]:
        """What goes wrong with one question ends its answers, and not the job."""
        try:
            yield
        except Refusal as refusal:
            if key == WARMING:
                raise
            too_long = isinstance(refusal, TooLong)
            self._end(
                Piece(question=key, finish="too_long" if too_long else "refused", error=str(refusal)[:2000])
            )
        except (RuntimeError, MemoryError) as error:
            if not ran_out(error) or key == WARMING:
                raise
            self._end(Piece(question=key, finish="failed", error=OUT_OF_MEMORY))

    def _send(self, piece: Piece) -> None:
        if piece.question in self.open:
            self.open[piece.question].sent += 1
        if piece.question != WARMING:
            self.desk.send(piece)

    def _end(self, piece: Piece) -> None:
        self._close(piece.question)
        self._send(piece)

    def _close(self, key: str) -> None:
        self.parts.pop(key, None)
        self.waiting.pop(key, None)
        if asked := self.open.pop(key, None):
            asked.speaker.decoder.drop([answer.row for answer in asked.answers])
