"""`roundhouse demo --loop`: an app asks a teacher, a round learns from that, and its adapter takes over."""

import random
import time
from collections.abc import Callable
from typing import Any

from openai import OpenAI

from nodeagent.client import Client
from nodeagent.protocol.errors import Refusal
from training.models import Project
from webapp.cli.output import note
from webapp.cli.progress import describe_round, follow_round
from webapp.demo import sample, teacher

FIRST, LATER = 500, 100  # requests
MAX_ERROR = 0.1  # its exam is too small to show a lower one
STEPS = 40


def play(client: Client, student: str, link_to: Callable[[str], str]) -> dict[str, Any]:
    """Returns how the project is served in the end."""
    rows = random.Random(0).sample(list(sample.rows(150)), FIRST + LATER)
    name = f"help-desk-{time.strftime('%m%d-%H%M%S')}"
    path = f"projects/demo/{name}"
    prices = {"price_in": 2.5, "price_out": 10}
    client.call(
        "POST",
        "endpoints",
        json={"name": "stand-in", "url": teacher.start(dict(rows)), "model": teacher.MODEL} | prices,
    )
    client.call(
        "PUT", f"{path}/serving", json={"teacher": "endpoint:stand-in", "route": "teacher", "keep_days": 7}
    )
    token = client.call("POST", f"{path}/tokens", json={"name": "demo app", "per_minute": 10_000})["token"]
    app = OpenAI(base_url=f"{client.url}/v1", api_key=token)

    def ask(text: str) -> tuple[str, str | None]:
        turns: Any = [{"role": "system", "content": sample.SYSTEM}, {"role": "user", "content": text}]
        answer = app.chat.completions.create(model="large", messages=turns)
        return answer.model, answer.choices[0].message.content

    def until(check: Callable[[dict[str, Any]], Any]) -> Any:
        while not (found := check(client.call("GET", f"{path}/serving"))):
            time.sleep(0.5)
        return found

    link = link_to(Project.objects.get(owner__username="demo", name=name).get_absolute_url())
    note(f"\nWatch it, with this one-time link:\n  {link}\n")
    note(f"An app sends {FIRST} synthetic messages. Its teacher is a stand-in, which looks the answers up.")
    for text, _ in rows[:FIRST]:
        ask(text)
    until(lambda now: now["last_hour"]["requests"] >= FIRST)
    new = {"cron": "0 3 * * *", "now": True, "student": student, "max_steps": STEPS}
    client.call("PUT", f"{path}/schedule", json=new)
    schedule = until(
        lambda now: (own := now["schedule"])["outcome"] and "making" not in own["outcome"] and own
    )
    if not schedule["round_id"]:
        raise Refusal(schedule["outcome"])
    ended = follow_round(client, client.call("GET", f"rounds/{schedule['round_id']}"))
    note(describe_round(ended, client.url))
    client.call("POST", f"rounds/{ended['id']}/promote", json={"reason": "The demo."})
    client.call("PUT", f"{path}/serving", json={"route": "sure", "max_error": MAX_ERROR, "check_share": 0.2})
    note(
        until(
            lambda now: (
                now["replicas"] and now["replicas"][0]["state"] in ("ready", "failed") and now["standing"]
            )
        )
    )
    answers = [(*ask(text), desk) for text, desk in rows[FIRST:]]
    own = [said == desk for model, said, desk in answers if model != "endpoint:stand-in"]
    note(f"Of {LATER} new messages, the adapter has answered {len(own)}, {own.count(False)} of them wrongly.")
    return until(lambda now: now["last_hour"]["requests"] >= FIRST + LATER and now)
