"""A hub of several processes, on real PostgreSQL, Redis and S3."""

import hashlib
import random
import time
from contextlib import closing
from datetime import timedelta

import httpx
import psycopg
import pytest
from botocore.exceptions import ReadTimeoutError
from django.core.files.storage import default_storage
from django.utils import timezone
from openai import OpenAI
from playwright.sync_api import expect

from machines.files import retention, store
from machines.models import StoredFile
from machines.outages import StorageAway
from tests.e2e.test_chat import settle
from tests.support.long_round import LongRound, write_data
from tests.support.processes import Hub, wait_for
from tests.support.services import S3, Postgres, Redis, ScaledHub
from tests.support.stand_in import StandIn, body

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with closing(S3(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def in_bucket(s3, settings, monkeypatch, tmp_path):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    options = {
        "bucket_name": s3.bucket,
        "location": tmp_path.name,
        "endpoint_url": s3.env["AWS_ENDPOINT_URL"],
    }
    options |= {"access_key": s3.env["AWS_ACCESS_KEY_ID"], "secret_key": s3.env["AWS_SECRET_ACCESS_KEY"]}
    bucket = {"BACKEND": "machines.files.s3.BucketStorage", "OPTIONS": options}
    settings.STORAGES = settings.STORAGES | {"default": bucket}


def test_a_whole_round_needs_no_disk(in_bucket, owner):
    round, machine = owner.train(), StandIn(owner)
    machine.take()
    machine.checkpoint(5)
    machine.report("snapshot", cause="requested")
    assert owner.round(round)["partial"]
    owner.api("POST", f"rounds/{round.pk}/resume", {})
    machine.work()
    assert owner.round(round)["score"] == 1
    whole = body(owner.request("GET", f"rounds/{round.pk}/download"))
    part = owner.client.get(f"/api/v1/rounds/{round.pk}/download", headers={"Range": "bytes=10-19"})
    assert len(whole) == owner.round(round)["adapter"]["size"] and body(part) == whole[10:20]


def test_a_stream_without_a_length_is_stored_and_read_from_anywhere(in_bucket, owner):
    content = random.Random(0).randbytes(17 * 2**20)  # three parts
    file = store.save(owner.user.pk, "a", (content[n : n + 99_999] for n in range(0, len(content), 99_999)))
    assert file.sha256 == hashlib.sha256(content).hexdigest() and store.is_whole(file)
    asked = []
    default_storage.client.meta.events.register(
        "provide-client-params.s3.GetObject", lambda params, **_: asked.append(params["Range"])
    )
    with file.open() as reader:
        reader.seek(2**24)
        assert reader.read(9) == content[2**24 :][:9] and asked == [f"bytes={2**24}-"]
        reader.file.raw.body.close()  # as when S3 hangs up on a slow reader
        assert reader.read() == content[2**24 + 9 :] and len(asked) == 2
    with store.on_disk(file) as path:
        assert path.read_bytes() == content
    assert not path.exists()
    assert store.is_whole(store.save(owner.user.pk, "empty", []))


def test_a_bucket_is_pruned_and_an_outage_is_not_taken_for_damage(in_bucket, owner):
    kept, orphan = StoredFile.objects.get(pk=owner.upload(b"kept")), store.write([b"orphan"])[0]
    retention.prune_orphans(timezone.now())
    assert default_storage.exists(orphan)
    retention.prune_orphans(timezone.now() + timedelta(days=2))
    assert kept.is_there and not StoredFile(path=orphan, size=6).is_there

    def down(**_):
        raise ReadTimeoutError(endpoint_url="")

    default_storage.client.meta.events.register("before-call.s3", down)
    with pytest.raises(StorageAway):
        store.is_whole(kept)


def test_a_running_embedded_hub_moves_to_postgresql_and_s3(hub, s3, tmp_path):
    data = write_data(tmp_path / "data.csv")
    round = hub.json("train", "p", "--student", "/models/any", "--data", data)
    wait_for(lambda: hub.api("GET", f"rounds/{round['id']}")["cause"] == "no_machine")
    rows = hub.client.http.get("datasets/1/download").raise_for_status().content
    files = hub.json("backup", "hub.tar")["files"]

    with closing(Postgres(tmp_path / "postgres")) as postgres:
        scaled = s3.env | {"DATABASE_URL": postgres.url(), "ROUNDHOUSE_S3_PREFIX": "moved"}
        scaled["ROUNDHOUSE_SECRET_KEY"] = (hub.home / "secret-key").read_text()
        done = hub.run("restore", "hub.tar", ROUNDHOUSE_HOME=str(tmp_path / "new/hub"), **scaled)
        assert f"{files} files" in done.stdout and not (tmp_path / "new/hub/files").exists()
        with closing(Hub(tmp_path / "new", **scaled).sign_in(hub.token)) as new:
            assert new.client.http.get("datasets/1/download").content == rows
            assert new.json("train", "p", "--data", "dataset:1")["id"] == round["id"] + 1


@pytest.fixture
def scaled(s3, tmp_path):
    with (
        closing(Postgres(tmp_path / "postgres")) as postgres,
        closing(Redis(tmp_path / "redis")) as redis,
        closing(ScaledHub(tmp_path, postgres.url(), redis.url, s3, lease=24)) as hub,
    ):
        yield hub.sign_up(), postgres, redis


def health(hub, name="web-1"):
    return httpx.get(f"{hub.url_of(name)}/healthz", timeout=60)


def test_a_round_outlives_a_fault_in_every_part(scaled, tiny_student, unbroken, new_page):
    hub, postgres, redis = scaled
    nodes = [hub.join("first"), hub.join("second")]  # on web-1; whichever is idle would take a doubled job
    round = LongRound(hub, tiny_student)
    page, watched = new_page(), hub.url_of("web-2")
    name, _, value = hub.cookie().partition("=")
    page.context.add_cookies([{"name": name, "value": value, "url": watched}])
    page.goto(f"{watched}/rounds/{round.id}/")
    page.evaluate("window.neverReloaded = true")

    def goes_on():
        """A new checkpoint needs the web process, the database, the broker, a worker and the bucket."""
        step = round.until_checkpoint(round.now()["checkpoint_step"] or 0)["checkpoint_step"]
        expect(page.locator("#log-card")).to_contain_text(f"Checkpoint {step:,} is on the hub")

    goes_on()
    for node in nodes:
        node.wait_until_connected()
    assert health(hub).status_code == 200

    redis.kill()
    assert health(hub).json()["broker"] is False
    step = round.now()["step"]
    round.until(lambda now: now["step"] > step)  # events need no Redis
    redis.start()
    goes_on()

    postgres.kill()
    postgres.start()
    goes_on()

    for node in nodes:
        node.proxy.hold_next_upload()
    wait_for(lambda: any(node.proxy.holding.is_set() for node in nodes))
    hub.programs["web-1"].kill()
    for node in nodes:  # as the proxy before the web processes would
        node.proxy.target = ("127.0.0.1", hub.ports["web-2"])
        node.proxy.restore()
    hub.launch("web-1")

    with psycopg.connect(hub.database_url, autocommit=True) as database:
        while not database.execute("select 1 from machines_claim where key like '%assemble%'").fetchone():
            time.sleep(0.002)
    for name in ("worker-1", "worker-2"):  # one of them is putting a checkpoint together
        hub.programs[name].process.kill()
    hub.launch("worker-1")

    assert len(round.finish()["attempts"]) == 1
    expect(page.locator("#head")).to_contain_text("done")
    assert page.evaluate("window.neverReloaded")
    assert round.weights() == unbroken
    assert health(hub, "web-2").status_code == 200

    # The machines are on web-2 by now, so these answers cross Redis.
    def chat(name, **how):
        client = OpenAI(base_url=f"{hub.url_of(name)}/v1", api_key=hub.token)
        model, messages = f"{round.now()['project']}:{round.id}-bare", [{"role": "user", "content": "hi"}]
        return client.chat.completions.create(model=model, messages=messages, max_tokens=200, **how)

    settle(hub)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat("web-1", stream=True))
    assert (
        streamed == chat("web-1").choices[0].message.content == chat("web-2").choices[0].message.content != ""
    )

    # A backup holds every file, with its hash, and moves the hub into a folder.
    files = hub.json("backup", "hub.tar")["files"]
    embedded = dict.fromkeys(["DATABASE_URL", "REDIS_URL", "ROUNDHOUSE_S3_BUCKET"], "")
    assert f"{files} files" in hub.run("restore", "hub.tar", **embedded).stdout
    assert files and not list(hub.folder.glob("celerybeat*"))
