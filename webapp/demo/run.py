"""What the demo does once its hub is up. From the upload on, it is an ordinary client of the API."""

import threading
from collections.abc import Callable
from subprocess import Popen

from django.urls import reverse
from sesame.utils import get_query_string

from machines.files import store
from nodeagent import login
from nodeagent.client import Client
from webapp.accounts.models import ApiToken, User
from webapp.cli import datasets
from webapp.cli.output import note, show
from webapp.cli.progress import describe_round, follow_round
from webapp.cli.serving import describe
from webapp.demo import loop, sample
from webapp.server.serving import Serving

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = {"max_steps": 40, "batch_size": 8, "lr": 5e-4, "validation_rows": 16, "checkpoint_every": 20}


def demonstrate(serving: Serving, exit_after: bool, as_json: bool, whole_loop: bool = False) -> int | None:
    user = User.ensure("demo", staff=True)
    user.tokens.filter(name="demo").delete()
    client = login.connect(serving.url, ApiToken.mint(user, "demo"))
    node = serving.join_own_computer(user)

    def link_to(path: str) -> str:
        return f"{serving.url}{reverse('sign-in-link')}{get_query_string(user)}&next={path}"

    def end_with_machine() -> None:
        if node.wait():  # it has said why
            serving.stop(1)

    if whole_loop:
        threading.Thread(target=end_with_machine, daemon=True).start()
        show(served := loop.play(client, STUDENT, link_to), as_json, describe(served))
        succeeded, link = bool(served["last_hour"]["adapter_share"]), link_to("/")
    else:
        succeeded, link = one_round(client, node, link_to, as_json)
    if exit_after:
        return int(not succeeded)
    note(f"\nThe hub keeps running at {serving.url}, until Ctrl-C. If you have not signed in yet:\n  {link}")
    return None


def one_round(
    client: Client, node: Popen[bytes], link_to: Callable[[str], str], as_json: bool
) -> tuple[bool, str]:
    with store.scratch() as folder:
        (path := folder / "synthetic-help-desk.csv").write_bytes(sample.as_csv())
        dataset = datasets.bring(
            client, str(path), mapping={"prompt_column": "message", "answer_column": "desk"}
        )
    new = {"project": "help-desk", "datasets": [dataset], "student": STUDENT, "system": sample.SYSTEM}
    round = client.call("POST", "rounds", json=new | RECIPE)
    link = link_to(round["url"])
    note(f"\nThe demo trains on synthetic help-desk messages. Watch it, with this one-time link:\n  {link}\n")

    def end_with_machine() -> None:
        if node.wait():  # it has said why
            client.call("POST", f"rounds/{round['id']}/cancel")

    threading.Thread(target=end_with_machine, daemon=True).start()
    ended = follow_round(client, round)
    show(ended, as_json, describe_round(ended, client.url))
    return ended["state"] == "done", link
