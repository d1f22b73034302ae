"""An owner as the hub sees one: through the API with a token, and through pages with a session."""

import json

from django.test import Client

from training.models import Round
from webapp.accounts.models import ApiToken, User

STUDENT = "/models/tiny"  # a folder, so that no test asks Hugging Face
COLOURS = ["red", "green", "blue", "amber"]


def colours_csv(rows=200, start=0):
    lines = [f"item {n} is {COLOURS[n % 4]},{COLOURS[n % 4]}" for n in range(start, start + rows)]
    return "\n".join(["prompt,completion", *lines, ""]).encode()


class Person:
    def __init__(self, name, staff=False):
        self.user = User.ensure(name, staff)
        self.token = ApiToken.mint(self.user, "tests")
        self.client = Client(headers={"Authorization": f"Bearer {self.token}"}, enforce_csrf_checks=True)
        self.browser = Client()
        self.browser.force_login(self.user)

    def request(self, method, path, body=None):
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        send = getattr(self.client, method.lower())
        return (
            send(f"/api/v1/{path}", body, kind)
            if body is not None
            else send(f"/api/v1/{path}", content_type=kind)
        )

    def api(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.status_code == 200, response.content
        return response.json()

    def refusal(self, method, path, body=None):
        response = self.request(method, path, body)
        assert 400 <= response.status_code < 500, response.content
        return response.json()["detail"]

    def page(self, path):
        response = self.browser.get(path)
        assert response.status_code == 200
        return response.content.decode()

    def upload(self, content, name="data.csv"):
        upload = self.api("POST", "uploads", {"name": name, "size": len(content)})
        return self.api("PUT", f"uploads/{upload['id']}?offset=0", content)["id"] if content else upload["id"]

    def dataset(self, content=None, name="data.csv", **how):
        upload = self.upload(colours_csv() if content is None else content, name)
        return self.api("GET", f"datasets/{self.api('POST', 'datasets', {'upload': upload, **how})['id']}")

    def train(self, project="colours", content=None, **options):
        datasets = options.pop("datasets", None) or [self.dataset(content)["id"]]
        new = {"project": project, "student": STUDENT, "datasets": datasets, "no_gguf": True} | options
        return Round.objects.get(pk=self.api("POST", "rounds", new)["id"])

    def round(self, round):
        return self.api("GET", f"rounds/{round.pk}")


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def colour_pairs(rows=200, start=0):
    numbers = range(start, start + rows)
    return jsonl(
        {"prompt": f"item {n} is {COLOURS[n % 4]}", "chosen": COLOURS[n % 4], "rejected": "grey"}
        for n in numbers
    )
