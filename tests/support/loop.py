"""The whole loop on a real hub, through OpenAI's client: from an empty project to the route `sure`."""

from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.processes import wait_for

SYSTEM = "You sort a customer's message. Answer with the name of its class, and with nothing else."
TEACHER = "endpoint:stand-in"


class Loop:
    def __init__(self, hub, service):
        self.hub = hub
        hub.run(
            "endpoints", "add", "stand-in", service.url, "--model", "m", "--price-in", 2.5, "--price-out", 10
        )
        self.serve("--teacher", TEACHER, "--route", "teacher", "--keep-days", 30)
        self.token = hub.run("projects", "token", "app", "it", "--per-minute", 10**6).stdout.strip()
        self.client, self.asked = (
            openai.OpenAI(base_url=f"{hub.url}/v1", api_key=self.token, max_retries=0),
            0,
        )

    def serve(self, *flags):
        return self.hub.json("projects", "serve", "app", *flags)

    def serving(self):
        return self.hub.api("GET", "projects/ada/app/serving")

    def ask(self, text):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        return self.client.chat.completions.create(model="gpt-4o", messages=messages)

    def replay(self, texts):
        """For each, the adapter's answer, or None where the teacher gave it."""
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(self.ask, texts))
        self.asked += len(texts)
        wait_for(lambda: self.hub.sql("select count(*) from training_keptrequest") == [(self.asked,)])
        return [None if each.model == TEACHER else each.choices[0].message.content for each in answers]

    def learn(self, *flags, seconds=240):
        """A scheduled round, and its promotion."""

        def concluded():
            said = self.serving()["schedule"]["outcome"]
            return said and "is making" not in said and "has started" not in said and said

        self.hub.run("projects", "schedule", "app", "--cron", "0 3 29 2 *", "--now", *flags)
        assert "asked staff to promote" in (said := wait_for(concluded, seconds=seconds)), said
        round = self.hub.api("GET", "rounds")["items"][0]
        self.hub.run("promote", round["id"])
        return round

    def take_over(self, *flags):
        self.serve("--route", "sure", *flags)
        wait_for(lambda: [each["state"] for each in self.serving()["replicas"]] == ["ready"])
        return self.serving()
