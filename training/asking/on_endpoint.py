"""Runs an asking against an endpoint: many calls at once, each stored as it arrives, within the cost cap.

The calls are tasks of an event loop that runs only while this thread waits. So the code between, which
uses the database, is ordinary code.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from django.conf import settings
from django.db import connection
from django.utils import timezone

from machines import wake
from machines.jobs import costs, events, kinds, transitions
from machines.models import Job
from machines.outages import OUTAGES
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Activity, Phase
from nodeagent.protocol.rows import Message
from training.asking import briefs, endpoints, questions
from training.asking.calling import GREETING_TOKENS, Completion, Kind, Trouble, size_of
from training.asking.pace import Pace
from training.asking.questions import Question
from training.models import Asking, Reply
from training.models.askings import MOST_TRIES

State, Problem = Job.State, Reply.Problem
LIMITS = (2048, 8192, 16_384)  # tokens, by how often the answer has been cut off
LOOK_SECONDS, LOG_SECONDS = 0.5, 15
GRACE_SECONDS = 20  # for the calls that are out when it has to end, since they are paid for
PATIENCE, FIRST_PATIENCE, BUSY_PATIENCE = 300, 30, 900  # seconds without an answer
MOST_FAILURES = 4
MOST_IN_A_ROW = 30  # rows that are left out, after which the rest would only waste money too


@dataclass(frozen=True)
class Ending:
    state: Job.State
    cause: str = ""
    reason: str = ""
    payer: int | None = None  # if it ends for that one alone


@dataclass(frozen=True)
class Call:
    question: Question
    began: float
    payer: int
    most: float  # that it can cost
    among: int  # calls at once


class Run:
    def __init__(self, asking: Asking, progressed: Callable[[], None]) -> None:
        self.asking, self.job_id, self.progressed = asking, asking.job_id, progressed
        self.endpoint = endpoints.usable(asking.job.owner_id, asking.brief.model)
        self.caller, self.checker = endpoints.caller(self.endpoint), briefs.Checker(asking.brief)
        self.pace, self.loop = Pace(), asyncio.new_event_loop()

        self.unread = questions.to_ask(asking)
        self.first: deque[Question] = deque()
        self.last: deque[Question] = deque()  # these met trouble, so they wait for the others
        self.out: dict[asyncio.Task[Completion], Call] = {}
        self.open: Counter[str] = Counter()  # how many rows wait for each question
        self.lately: dict[str, None] = {}  # settled since `unread` may have read their replies
        self.total = len(asking.sample) if asking.only_sample else asking.size
        self.settled = self.in_a_row = self.longest = 0

        self.payer = self.job_id
        self.owed: dict[int, float] = defaultdict(float)  # by payer, and not stored yet
        self.allowance: float | None = math.inf  # None while another job has the payer's cap
        self.trouble: Trouble | None = None
        self.ending: Ending | None = None
        self.ends_by = math.inf
        self.looked_at, self.logged_at = -math.inf, time.monotonic()

    def run(self) -> Ending:
        try:
            while not self.ending or (self.out and time.monotonic() < self.ends_by):
                if time.monotonic() - self.looked_at >= LOOK_SECONDS:
                    self.look()
                self.send()
                connection.close()  # back to the pool, while the service takes its time
                self.take(self.wait())
            self.look()
            return self.ending
        finally:
            self.loop.run_until_complete(self.abandon())
            self.loop.close()

    def end(self, state: Job.State, cause: str = "", reason: str = "", payer: int | None = None) -> None:
        if not self.ending:
            self.ending, self.ends_by = Ending(state, cause, reason, payer), time.monotonic() + GRACE_SECONDS

    def look(self) -> None:
        """Shows the progress, and finds out what has changed: a Stop, the endpoint, who pays."""
        self.looked_at = time.monotonic()
        try:
            job = self.report()
            if job.stop_cause or job.state != State.RUNNING:
                cause = job.stop_cause or "requested"
                self.end(State.STOPPED, cause, transitions.SNAPSHOTS[cause], job.ended_for)
            self.endpoint = endpoints.usable(job.owner_id, self.asking.brief.model)
        except Refusal as refusal:
            self.end(State.FAILED, "refused", str(refusal))
            return
        terms = kinds.terms_of([job])[0][1]
        self.payer, self.allowance = terms.payer or job.pk, math.inf
        if terms.cap is not None and not self.endpoint.is_priced:
            self.end(State.FAILED, "refused", endpoints.NO_PRICES.format(self.endpoint), self.payer)
        elif terms.cap is not None:
            self.allowance = costs.promise(job.pk, self.payer, terms.cap, timezone.now())

    def report(self) -> Job:
        with transitions.locked(self.job_id) as job:
            if job.state != State.RUNNING:
                return job
            job.latest.phase = Phase(
                name=Activity.ANSWERING, done=self.settled, total=self.total, unit="rows"
            )
            stuck = self.trouble and self.looked_at - self.pace.troubled_since > 2
            job.reason = f"{self.trouble} The hub keeps trying." if stuck else ""
            if self.allowance is None:
                job.reason = "Waiting to see what the round's other job leaves of its cost cap."
            job.save(update_fields=["latest", "reason"])
            if self.looked_at - self.logged_at >= LOG_SECONDS:
                self.logged_at = self.looked_at
                spent = f", for {units.money(cost)}" if (cost := job.cost()) else ""
                progress = f"{self.settled:,} of {self.total:,} rows{spent}, {int(self.pace.width)} at once."
                events.note(job, "log", f"{progress} {job.reason}".strip())
            wake.job(job.pk)
            wake.owner(job.owner_id)
        return job

    def send(self) -> None:
        while (
            not self.ending and self.pace.room(len(self.out), time.monotonic()) and (question := self.next())
        ):
            messages = briefs.messages_for(self.asking.brief, question.turns, question.reply)
            tools, schema = question.row.get("tools"), self.asking.brief.json_schema
            # No tokenizer makes more tokens than there are bytes, and JSON's marks outweigh a template's.
            reading = self.endpoint.cost(size_of([messages, tools, schema]), 0)
            if not (limit := self.limit_for(question, reading)):
                self.first.appendleft(question)
                if not self.out and self.allowance is not None:
                    self.end(State.STOPPED, "cost", transitions.SNAPSHOTS["cost"], self.payer)
                return
            task = self.loop.create_task(self.call(question, messages, limit))
            most = reading + self.endpoint.cost(0, limit)
            self.out[task] = Call(question, time.monotonic(), self.payer, most, int(self.pace.width))

    async def call(self, question: Question, messages: list[Message], limit: int) -> Completion:
        """When a row fails again, a greeting shows whether the row is at fault, or the service is down."""
        tools, schema = question.row.get("tools"), self.asking.brief.json_schema
        try:
            return await self.caller.ask(messages, limit, settings.CALL_SECONDS, tools, schema)
        except Trouble as trouble:
            if trouble.kind == Kind.PASSING and question.failures:
                with suppress(Trouble):
                    trouble.greeting = await self.caller.greet(settings.CALL_SECONDS)
            raise

    def limit_for(self, question: Question, reading: float) -> int:
        """As many tokens as the cap can pay for, whatever the calls that are out come to. Zero if too few."""
        limit = LIMITS[question.reply.tries if question.reply.problem == Problem.CUT else 0]
        left = (self.allowance or 0) - sum(call.most for call in self.out.values()) - reading
        if self.allowance is not None and left >= self.endpoint.cost(0, limit):
            return limit
        affordable = int(left / self.endpoint.cost(0, 1)) if left > 0 else 0
        return affordable if affordable >= max(GREETING_TOKENS, 2 * self.longest) else 0

    def next(self) -> Question | None:
        if self.first:
            return self.first.popleft()
        for question in self.unread:
            key = question.reply.key
            if question.reply.is_final or key in self.lately:
                self.settled += 1
            else:
                self.open[key] += 1
                if self.open[key] == 1:
                    return question
            if time.monotonic() - self.looked_at >= LOOK_SECONDS:  # a long stretch that is answered already
                return None
        if not (self.last or self.out):
            self.end(State.DONE)
        return self.last.popleft() if self.last else None

    def wait(self) -> set[asyncio.Task[Completion]]:
        now = time.monotonic()
        until = min(
            self.looked_at + LOOK_SECONDS,
            self.pace.paused_until if self.pace.paused_until > now else math.inf,
        )
        seconds = max(0, until - now)
        if not self.out:
            time.sleep(0 if self.ending else seconds)
            return set()
        waiting = asyncio.wait(self.out, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return self.loop.run_until_complete(waiting)[0]

    def take(self, ended: set[asyncio.Task[Completion]]) -> None:
        replies, now = [], time.monotonic()
        for task in ended:
            call = self.out.pop(task)
            try:
                self.answered(call, task.result(), now)
            except Trouble as trouble:
                if not self.troubled(call, trouble, now):
                    continue
            replies.append(reply := call.question.reply)
            if reply.is_final:
                self.settle(reply)
            else:
                self.first.append(call.question)
        if replies or self.owed:
            self.store(replies)

    def pay(self, call: Call, completion: Completion) -> float | None:
        if not self.endpoint.is_priced:
            return None
        cost = self.endpoint.cost(completion.tokens_in, completion.tokens_out)
        self.asking.estimated |= completion.estimated
        self.allowance = self.allowance and self.allowance - cost
        self.owed[call.payer] += cost
        return cost

    def answered(self, call: Call, completion: Completion, now: float) -> None:
        self.pace.answered(call.began, now)
        self.longest = max(self.longest, completion.tokens_out)
        text, problem = self.checker.check(completion.text, bool(completion.calls))
        cost, share = self.pay(call, completion), (now - call.began) / min(call.among, self.total)
        call.question.reply.note(text, completion.calls, completion.problem or problem, cost, share)

    def troubled(self, call: Call, trouble: Trouble, now: float) -> bool:
        """Whether its row is given up."""
        question, self.trouble = call.question, trouble
        if trouble.kind == Kind.LASTING:
            self.end(State.FAILED, "service", str(trouble))
            return False
        if trouble.kind == Kind.BUSY:
            self.pace.busy(call.began, now, trouble.wait)
        elif trouble.greeting:
            self.pay(call, trouble.greeting)
            self.pace.is_up()
            question.failures += 1
        elif trouble.kind == Kind.PASSING:
            self.pace.failed(call.began, now)
            question.failures = question.failures or 1
        if trouble.kind == Kind.REJECTED or question.failures >= MOST_FAILURES:
            question.reply.problem = Problem.REJECTED if trouble.kind == Kind.REJECTED else Problem.FAILED
            question.reply.text, question.reply.tries = str(trouble), MOST_TRIES
            return True
        self.last.append(question)
        patience = (
            BUSY_PATIENCE if trouble.kind == Kind.BUSY else PATIENCE if self.pace.answers else FIRST_PATIENCE
        )
        if max(now, self.pace.paused_until) - self.pace.troubled_since > patience:
            asks = f" It asks for a wait of {units.duration(trouble.wait)}." if trouble.wait else ""
            self.end(State.FAILED, "service", f"{trouble}{asks}")
        return False

    def settle(self, reply: Reply) -> None:
        self.settled += self.open.pop(reply.key)
        self.lately[reply.key] = None
        if len(self.lately) > 10 * questions.BATCH:
            del self.lately[next(iter(self.lately))]
        if reply.problem != Problem.FAILED:  # those all come last
            self.in_a_row = 0 if reply.is_usable else self.in_a_row + 1
        if self.in_a_row >= MOST_IN_A_ROW:
            reason = f"{MOST_IN_A_ROW} prompts in a row got no answer that can be used."
            self.end(State.FAILED, "answers", f"{reason} {questions.why_unusable(reply)}")

    def store(self, replies: list[Reply]) -> None:
        """Waits for the database if need be, since these are paid for."""
        while True:
            try:
                with (
                    suppress(Refusal),
                    transitions.locked(self.job_id),
                ):  # once removed, it takes no more rows
                    questions.save(replies)
                    for payer, amount in self.owed.items():
                        costs.charge(self.job_id, payer, amount)
                    if self.asking.estimated:
                        Asking.objects.filter(pk=self.asking.pk, estimated=False).update(estimated=True)
                    self.progressed()
                self.owed.clear()
                return
            except OUTAGES:
                connection.close()
                time.sleep(1)

    async def abandon(self) -> None:
        for task in self.out:
            task.cancel()
        await asyncio.gather(*self.out, return_exceptions=True)
        await self.caller.close()
