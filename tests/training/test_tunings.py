"""OpenAI's fine-tuning API, through the real client. tests/e2e adds a real machine and a large file."""

import httpx
import openai
import pytest
from django.test import Client
from openai.types.fine_tuning import FineTuningJob, FineTuningJobEvent

from machines import chores
from tests.support.people import STUDENT, colour_pairs, colours_csv
from tests.support.stand_in import StandIn
from training.models import Dataset, Round

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says that the service has closed


def client_of(token):
    def handle(request):
        headers = {"Authorization": request.headers["Authorization"]}
        kind = request.headers.get("Content-Type", "")
        response = Client().generic(
            request.method, request.url.raw_path.decode(), request.read(), kind, headers=headers
        )
        return httpx.Response(
            response.status_code, headers=dict(response.headers), content=b"".join(response)
        )

    return openai.OpenAI(
        base_url="http://hub/v1",
        api_key=token,
        max_retries=0,
        http_client=httpx.Client(transport=httpx.MockTransport(handle)),
    )


@pytest.fixture
def client(owner):
    return client_of(owner.token)


def upload(client, content=None):
    return client.files.create(file=("data", content or colours_csv()), purpose="fine-tune").id


def test_a_job_goes_from_its_file_to_a_model_that_the_next_continues(owner, client):
    jobs, chosen = (
        client.fine_tuning.jobs,
        {"n_epochs": 2, "batch_size": "auto", "learning_rate_multiplier": 0.5},
    )
    file, method = upload(client), {"type": "supervised", "supervised": {"hyperparameters": chosen}}
    job = jobs.create(
        model=STUDENT,
        training_file=file,
        validation_file=upload(client, colours_csv(40, 900)),
        suffix="my colours",
        seed=3,
        method=method,
    )
    round = Round.objects.get()
    assert job.status == "queued" and (round.options.epochs, round.options.seed, round.exam.row_count) == (
        2,
        3,
        40,
    )
    assert round.options.lr == owner.train("plain").options.lr / 2
    StandIn(owner).work()
    done = FineTuningJob.model_validate(jobs.retrieve(job.id).to_dict())
    assert (done.status, done.fine_tuned_model) == (
        "succeeded",
        f"my-colours:{round.pk}",
    ) and done.finished_at
    events = [FineTuningJobEvent.model_validate(each.to_dict()) for each in jobs.list_events(job.id, limit=2)]
    assert [each.data["step"] for each in events if each.type == "metrics"] == [3, 2, 1]
    later = jobs.create(
        model=done.fine_tuned_model,
        training_file=upload(client, colour_pairs()),
        method={"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.2}}},
        metadata={"a": "b"},
    )
    last = Round.objects.first()
    assert (last.parent, last.options.objective, last.options.beta) == (round, "dpo", 0.2)
    assert [each.id for each in jobs.list(limit=1)] == [later.id, job.id]
    assert [each.id for each in jobs.list(metadata={"a": "b"})] == [later.id]
    assert jobs.cancel(later.id).status == "cancelled"
    with pytest.raises(openai.BadRequestError, match="has ended"):
        jobs.cancel(later.id)


def test_files_are_listed_read_back_and_deleted(client):
    file, bad = upload(client), upload(client, b'{"x": 1, "y": 2}')
    assert [(each.id, each.status) for each in client.files.list()] == [(bad, "error"), (file, "processed")]
    assert client.files.content(file).content == colours_csv() and client.files.delete(file).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file)
    with pytest.raises(openai.BadRequestError, match="fine-tune"):
        client.files.create(file=b"x", purpose="batch")
    with pytest.raises(openai.BadRequestError, match="not ready"):
        client.fine_tuning.jobs.create(model=STUDENT, training_file=bad)
    assert not list(client.fine_tuning.jobs.list())


def test_a_job_waits_for_a_file_that_is_still_being_read(client):
    jobs, file = client.fine_tuning.jobs, upload(client)
    Dataset.objects.update(state="importing")
    made = [
        jobs.create(model=STUDENT, training_file=file, method={"type": kind})
        for kind in ("supervised", "supervised", "dpo")
    ]
    assert {each.status for each in made} == {"validating_files"} and jobs.cancel(
        made[1].id
    ).status == "cancelled"
    chores.find_missed(), chores.find_missed()
    assert [jobs.retrieve(each.id).status for each in made] == ["queued", "cancelled", "failed"]
    assert "needs pairs" in jobs.retrieve(made[2].id).error.message


def test_an_apps_token_cannot(owner):
    owner.train()
    token = owner.api("POST", "projects/owner/colours/tokens", {"name": "app"})["token"]
    with pytest.raises(openai.PermissionDeniedError):
        upload(client_of(token))
