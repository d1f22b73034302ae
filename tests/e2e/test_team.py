"""A team's day: in the browser, from the command line, and through OpenAI's client."""

import json
import re
from contextlib import closing

import openai
import pytest
from playwright.sync_api import expect

from machines.launchers import credentials
from tests.support.long_round import write_data
from tests.support.people import Person, colour_pairs, colours_csv
from tests.support.processes import Hub, wait_for
from tests.support.repositories import TOKEN, Repositories
from tests.support.stand_in import StandIn, right

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


def press(page, name):
    with page.expect_navigation():
        name = re.compile(f"^{name}")
        page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first.click()


@pytest.fixture
def site(monkeypatch):
    with closing(Repositories()) as site:
        monkeypatch.setenv("HF_ENDPOINT", site.url), monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield site


@pytest.fixture
def lab(owner, site, serve_a_copy):
    """The pages of a project and of the first of its two rounds, and two people to share it with."""
    editor, viewer, box = Person("editor"), Person("viewer"), StandIn(owner)
    first, _ = [owner.train(lr=lr) for lr in (1e-3, 2e-3)]
    box.work(adapter=lambda row: "teal" if "1 is" in row["messages"][0]["content"] else right(row))
    editor.dataset(colours_csv(40, 1000), "old.csv")
    credentials.store(owner.user.pk, "huggingface", {"token": TOKEN})
    url = serve_a_copy().url
    return url + first.project.get_absolute_url(), url + first.get_absolute_url(), editor, viewer


def test_two_members_work_in_one_project_and_an_outsider_reaches_none_of_it(
    owner, outsider, site, lab, new_page
):
    project, first, editor, viewer = lab
    (owning := new_page(owner)).goto(first)
    owning.get_by_text("Publish to Hugging Face").click()
    owning.get_by_label("The repository").fill("acme/colours")
    press(owning, "Publish")
    expect(owning.locator("[id^=publication-]")).to_contain_text("done")
    assert site.private == {"acme/colours": True}
    owning.goto(f"{project}members/")
    for role in ("editor", "viewer"):
        owning.get_by_label("Username").fill(role)
        owning.get_by_label("Role").select_option(role)
        press(owning, "Share")

    (page := new_page(editor)).goto(first)
    seen = set()
    page.on("framenavigated", lambda frame: seen.add(frame.url))
    page.get_by_text("Name and notes").click()
    page.get_by_label("Name", exact=True).fill("slow")
    press(page, "Save")
    with page.expect_download() as download:
        page.get_by_role("link", name="Config").click()
    page.locator("#after").click()
    press(page, "The label is wrong")
    press(page, "Save")
    expect(page.locator("#dataset")).to_contain_text("The data corrects rows of exam 1")
    expect(page.locator("#changes")).to_contain_text("teal")
    press(page, "Browse and edit")
    page.get_by_label("Search the rows").fill("item 12 is")
    press(page, "Search")
    press(page, "Edit the row")
    page.get_by_label("Assistant").fill("plum")
    press(page, "Keep the change")
    press(page, "Save a new version")
    expect(page.locator("#changes")).to_contain_text("plum")
    page.goto(f"{project}exams/")
    page.get_by_label("Name").fill("old")
    page.get_by_label("Dataset").select_option(label="old.csv")
    press(page, "Add the guard")
    press(page, "Use")
    expect(page.locator("#versions tr", has_text="present")).to_have_text(
        [re.compile("3, guard old"), re.compile(r"^\s*1")]
    )
    press(page, "New round")
    page.get_by_text("Repeat a round").click()
    page.get_by_label("Config (TOML)").fill(download.value.path().read_text())
    press(page, "Start the round")
    expect(page.locator("#head")).to_contain_text("Started by editor")
    expect(page.locator("#details")).to_contain_text("1.0e-03")

    (viewing := new_page(viewer)).goto(project)
    press(viewing, "Compare the ticked rounds")
    expect(viewing.locator("#compared")).to_contain_text("slow")
    seen.add(viewing.url)
    viewing.goto(page.url)
    expect(viewing.locator("#log span").first).to_be_visible()
    expect(viewing.locator("#stop")).to_be_hidden()
    press(owning, "Remove")  # the editor
    expect(page.locator("h1")).not_to_contain_text("Round")

    stranger = new_page(outsider)
    assert {stranger.request.get(each).status for each in seen if "/new/" not in each} == {404}
    assert len(seen) > 8


def test_a_config_repeats_a_round_on_another_hub_and_openais_client_fine_tunes(
    start_hub, tiny_student, tmp_path
):
    hub = start_hub(ROUNDHOUSE_MAX_BODY_BYTES=2**20)
    hub.join("one", slow=False)
    data = write_data(tmp_path / "data.csv", 60)
    data.write_text(data.read_text().replace("prompt,completion", "text,intent"))
    columns = ["--prompt-column", "text", "--answer-column", "intent"]
    made = hub.json(
        "train",
        "colours",
        "--student",
        tiny_student,
        "--data",
        data,
        *columns,
        "--max-steps",
        3,
        "--no-gguf",
        "--name",
        "first",
        "--follow",
    )
    (tmp_path / "round.toml").write_text(hub.run("rounds", "config", made["id"]).stdout)
    assert not hub.json("rounds", "gate", made["id"], status=1)["passed"]
    row, *_ = hub.json("rounds", "answers", made["id"])
    (tmp_path / "fixes.csv").write_text(f"intent;text\nteal;{row['prompt']}\n")
    edited = hub.json("datasets", "edit", 1, "--fixes", "fixes.csv")["id"]
    hub.run("datasets", "download", edited, "--lines", "-o", "rows.jsonl")
    fixed = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[row["line"] - 2])
    assert (fixed["line"], fixed["messages"][1]["content"]) == (row["line"], "teal")
    hub.run("exams", "download", "colours", "-o", "exam.jsonl")
    assert row["prompt"] in (tmp_path / "exam.jsonl").read_text()

    with closing(Hub(tmp_path / "other").sign_up()) as other:
        other.join("two", slow=False)
        again = ["train", "copy", "--config", tmp_path / "round.toml"]
        assert "lacks data.csv" in other.run(*again, status=1).stderr
        copy = other.json(*again, "--data", data)["id"]

        client = openai.OpenAI(base_url=f"{hub.url}/v1", api_key=hub.token)
        large = ("large.jsonl", b"\n" * 2**22 + colour_pairs(20))
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="rh_unknown").files.create(file=large, purpose="fine-tune")
        file = client.files.create(file=large, purpose="fine-tune")
        job = client.fine_tuning.jobs.create(
            model=str(tiny_student), training_file=file.id, method={"type": "dpo"}
        )
        assert wait_for(lambda: other.api("GET", f"rounds/{copy}")["adapter"]) == made["adapter"]

    job = wait_for(lambda: (now := client.fine_tuning.jobs.retrieve(job.id)).finished_at and now)
    assert (job.status, file.bytes) == ("succeeded", len(large[1])) and job.trained_tokens
    answer = client.chat.completions.create(
        model=job.fine_tuned_model, messages=[{"role": "user", "content": "item 1"}], max_tokens=3
    )
    assert answer.model == job.fine_tuned_model
    assert "objective" in hub.json("rounds", "compare", 1, 2)["differing"]
