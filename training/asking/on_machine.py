"""Runs an asking on a machine, in passes. To the machine, each is a sitting of the rows that still wait."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from pydantic import ValidationError

from machines.files import store
from machines.jobs import transitions
from machines.models import Job, JobFile
from nodeagent.protocol.rows import dump_line, load_lines
from nodeagent.protocol.shapes import Shape, objection
from nodeagent.protocol.specs import ADAPTER, EXAM_ROWS, Answer, ExamSpec, Student
from training import outputs, students
from training.asking import briefs, questions
from training.asking.questions import Question
from training.models import Asking, Reply

PASS_ROWS = 10_000  # a machine holds the tokens of them all
LIMITS = (2048, 8192, 16_384)  # bytes, by how often an answer has been cut off
NO_REFERENCE = [{"role": "assistant", "content": "."}]  # a sitting finds the prompt by where this begins


def begin_pass(asking: Asking) -> bool:
    """False if no row waits."""
    waiting: dict[str, Question] = {}
    for question in questions.to_ask(asking):
        if not question.reply.is_final:
            waiting[question.reply.key] = question
        if len(waiting) == PASS_ROWS:
            break
    if not waiting:
        return False
    brief, model = asking.brief, asking.brief.model
    lines = [
        dump_line(
            {
                "key": key,
                "messages": briefs.messages_for(brief, each.turns, each.reply),
                "references": NO_REFERENCE,
            }
            | ({"tools": each.row["tools"]} if "tools" in each.row else {})
        )
        for key, each in waiting.items()
    ]
    cuts = max(each.reply.tries * (each.reply.problem == Reply.Problem.CUT) for each in waiting.values())
    is_free = brief.json_schema and objection(brief.json_schema)  # then its answers are only checked
    spec = ExamSpec(
        student=Student(id=model.student, revision=model.revision),
        answer_limit=max(len(name.encode()) for name in brief.choices) + 32
        if brief.choices
        else LIMITS[cuts],
        shape=Shape() if is_free else Shape(choices=brief.choices, json_schema=brief.json_schema),
        **model.model_dump(include={"method", "precision", "thinking"}),
    )
    tokens = min(max(map(len, lines)) // 3, 1024)
    needs = students.needs(
        model.student, model.parameters, tokens, model.method, 0, model.precision, model.family
    )
    needs.disk_mib += 2 * asking.adapter.size // 2**20 if asking.adapter else 0
    inputs = {EXAM_ROWS: store.save(asking.job.owner_id, EXAM_ROWS, lines)}
    inputs |= {ADAPTER: asking.adapter} if asking.adapter else {}
    transitions.release(asking.job_id, spec.model_dump(), needs, inputs)
    return True


def keys_of_pass(job: Job) -> list[str]:
    with job.files.get(role=JobFile.Role.INPUT, name=EXAM_ROWS).file.open() as file:
        return [row["key"] for row in load_lines(iter(file.readline, b""))]


def check_pass(job: Job) -> None:
    if job.ready:
        outputs.checked_answers(job, len(keys_of_pass(job)), job.spec["answer_limit"])


def end_pass(done: Job) -> None:
    answers = outputs.checked_answers(done, len(keys_of_pass(done)), done.spec["answer_limit"])
    replies = replies_after(done, answers)
    usable = sum(reply.is_usable for reply in replies)
    with transitions.locked(done.pk) as job:
        if job.ended_at == done.ended_at:
            questions.save(replies)
            transitions.again(job, f"{usable:,} of these {len(answers):,} answers can be used.")


def keep_checkpoint(job: Job) -> None:
    """For a pass that will never finish. Its checkpoint is its answers so far, unless it is damaged."""
    if saved := job.checkpoints().first():
        with suppress(ValidationError, IndexError), saved.file.open() as file:
            questions.save(replies_after(job, map(Answer.model_validate_json, iter(file.readline, b""))))


def replies_after(job: Job, answers: Iterable[Answer]) -> list[Reply]:
    asking, keys = job.asking, keys_of_pass(job)
    checker, earlier, rest = briefs.Checker(asking.brief), dict[str, Reply](), iter(keys)
    while some := list(islice(rest, questions.BATCH)):
        earlier |= {reply.key: reply for reply in asking.replies.filter(key__in=some)}
    seconds = 1 / rate if (rate := job.summary.rows_per_second) else 0
    price, replies = job.attempts.values_list("price", flat=True).last(), {}
    for answer in answers:
        key = keys[answer.row]
        reply = replies[key] = earlier.get(key) or Reply(asking=asking, key=key)
        text, problem = checker.check(answer.text.replace("\0", "").strip(), bool(answer.calls))
        if answer.broken_call or not answer.stopped:
            problem = Reply.Problem.NO_CLASS if asking.brief.choices else Reply.Problem.CUT
        reply.note(text, answer.calls or [], problem, price and price * seconds / 3600, seconds)
    return list(replies.values())
