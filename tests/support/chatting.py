"""An app that asks the hub in this process, and a stand-in machine that answers over its line."""

import asyncio
import json
import queue
import threading
import time
from collections import Counter, defaultdict
from datetime import timedelta

from channels.layers import get_channel_layer
from django.db.models import F
from django.test import AsyncClient, Client
from django.utils import timezone

from machines import lines
from machines.models import Attempt, Job
from nodeagent.protocol.events import Loaded, Phase, Piece
from tests.support.people import COLOURS
from tests.support.stand_in import StandIn
from training.chat import recording
from training.models import Dataset, Serving
from training.requests.keeping import Served

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


def until(check):
    give_up = time.monotonic() + 60
    while not (found := check()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return found


def chats():
    return Job.objects.filter(kind="chat").order_by("pk")


def trained(owner, box, **options):
    round = owner.train(**{"no_exam": True} | options)
    box.work()
    round.refresh_from_db()
    return round


def promoted(staff, box, round):
    staff.api("POST", f"rounds/{round.pk}/promote", {"override": True, "reason": "To chat."})
    box.work()
    return round


class Asker:
    """Makes a request in the background, and keeps what has come of it so far."""

    def __init__(self, person, model, **fields):
        token = getattr(person, "token", person)
        self.text, self.loop = "", asyncio.new_event_loop()
        self.task = self.loop.create_task(self.ask(token, {"model": model, "messages": HELLO} | fields))
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self):
        self.loop.run_until_complete(asyncio.wait([self.task]))
        while others := asyncio.all_tasks(self.loop):  # what goes on after the answer
            self.loop.run_until_complete(asyncio.wait(others))
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())

    async def ask(self, token, body):
        headers = {"Authorization": f"Bearer {token}"}
        response = await AsyncClient().post(PATH, body, "application/json", headers=headers)
        self.status, self.headers = response.status_code, response.headers
        if not response.streaming:
            self.text = response.content.decode()
            return
        async for part in response:
            self.text += part.decode()

    def wait(self):
        self.thread.join(60)
        self.task.result()
        return self

    def leave(self):
        self.loop.call_soon_threadsafe(self.task.cancel)
        self.thread.join(60)

    def json(self):
        return json.loads(self.wait().text)

    def content(self):
        return self.json()["choices"][0]["message"]["content"]

    def chunks(self):
        return [json.loads(line[6:]) for line in self.wait().text.splitlines() if line.startswith("data: {")]

    def error(self):
        return self.json()["error"]


class Box(StandIn):
    """It stands in for the socket too, with the socket's own switchboard. With `answers`, a function from a
    question to its text and confidence, it answers by itself."""

    answers = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.layer, self.lock, self.questions = get_channel_layer(), threading.RLock(), queue.Queue()
        self.switchboard, self.parts, self.told = lines.Switchboard(self.layer), defaultdict(str), []
        self.layer.inboxes[self.connection.uid] = self
        self.layer.groups[lines.group(self.connection.uid)].add(self.connection.uid)

    def put(self, message):
        with self.lock:
            for ask in self.switchboard.from_asker(message):
                self.told.append(ask)
                self.parts[ask.key] += ask.part
                if ask.last:
                    self.key, question = ask.key, json.loads(self.parts.pop(ask.key))
                    if self.answers:
                        text, confidence = self.answers(question)
                        self.say(text, confidence=confidence)
                    else:
                        self.questions.put((ask.key, question))

    def take(self):
        """Work other than serving, which only runs beside it."""
        super().take()
        self.attempt = Attempt.objects.filter(pk__in=self.held, shares_device=False).first()
        return self.attempt

    def start(self, loaded=True):
        """Has the engine of each chat job that it is given say that it is there."""
        super().take()
        before = self.attempt
        for attempt in Attempt.objects.filter(pk__in=self.held, job__kind="chat", events_count=0):
            self.attempt = attempt
            self.send(Phase(name="Starting"), *[Loaded(revision="r", parameters=1)] * loaded)
        self.attempt = Attempt.objects.filter(pk__in=self.held, job__kind="chat").last() or before
        return self

    def question(self):
        """Waits for the next one."""
        until(lambda: self.start(loaded=False) and not self.questions.empty())
        self.key, question = self.questions.get()
        return question

    def pieces(self, *pieces):
        with self.lock:
            for fields in pieces:
                self.switchboard.from_machine(Piece(question=self.key, **{"calls": []} | fields))

    def say(self, *contents, finish="stop", **last):
        ending = [{"finish": finish, "prompt_tokens": 7, "tokens": 3} | last] if finish else []
        self.pieces(*({"content": content} for content in ("", *contents)), *ending)

    def answer(self, *contents, **last):
        question = self.question()
        self.say(*contents, **last)
        return question

    def hang_up(self):
        self.connection.close()
        with self.lock:
            self.switchboard.close()

    def go_silent(self):
        self.machine.attempts.update(expires_at=F("expires_at") - timedelta(seconds=50))


class Project:
    """One that begins with an app and a teacher, and keeps its requests."""

    def __init__(self, owner):
        self.owner = owner
        self.serve(teacher="endpoint:big", route="teacher", keep_days=30)
        self.token = self.api("POST", "tokens", {"name": "app", "per_minute": 10**6})["token"]

    def api(self, method, path, body=None):
        return self.owner.api(method, f"projects/owner/colours/{path}", body)

    def serve(self, **how):
        return self.api("PUT", "serving", how)

    def serving(self):
        return self.api("GET", "serving")

    def ask(self, *texts, system="Name the colour.", **fields):
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return Asker(
            self.token, "gpt-4o", messages=[{"role": "system", "content": system}, *turns], **fields
        ).wait()

    def feedback(self, asked, token=None, **given):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        return Client().post(
            "/v1/feedback", {"id": asked.json()["id"]} | given, "application/json", headers=headers
        )

    def kept(self, show="all", search=""):
        return self.api("GET", f"requests?show={show}&search={search}")["items"]

    def fill(self, rows, start=0):
        """As if so many had been asked, and the teacher had answered."""
        pk, records = Serving.objects.get().project_id, []
        for n in range(start, start + rows):
            turns = [{"role": "system", "content": "Name the colour."}, {"role": "user", "content": item(n)}]
            said = {"teacher": "endpoint:big (large)", "teacher_said": {"content": COLOURS[n % 4]}}
            served = Served({"messages": turns}, timezone.now(), by_teacher=True, drawn=True, **said)
            records.append(recording.Record(pk, served.at, Counter(), served, True, True))
        recording.store(pk, records)

    def dataset(self):
        return Dataset.objects.get(pk=self.api("POST", "requests/dataset")["id"])


def item(number):
    return f"item {number} is {COLOURS[number % 4]}"
