import queue
import threading
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
from django.db import OperationalError
from django.utils import timezone

from machines import chores, claims
from machines.fair_pool import FairPool, Task
from machines.files import store
from machines.models import Claim, StoredFile
from machines.outages import StorageAway
from tests.support.processes import PATIENCE, wait_for
from training.datasets import importing, lifecycle
from training.models import Dataset
from training.readers import Mapping


def test_calls_during_a_run_become_one_more_run():
    runs = []

    @chores.coalesced
    def work():
        runs.append("began")
        for _ in range(5 if len(runs) == 1 else 0):
            work()
        runs.append("ended")

    work()
    assert runs == ["began", "ended"] * 2


def test_a_chore_that_met_an_outage_is_done_once_its_claim_has_run_out(owner, monkeypatch, caplog):
    def away(_path):
        raise OperationalError

    upload = owner.api("POST", "uploads", {"name": "a", "size": 3})["id"]
    with monkeypatch.context() as patch:
        patch.setattr(store, "read", away)
        owner.api("PUT", f"uploads/{upload}?offset=0", b"abc")
    caplog.clear()
    chores.find_missed()
    assert StoredFile.objects.get().state == "assembling"
    Claim.objects.update(until=timezone.now())
    chores.find_missed()
    assert StoredFile.objects.get().open().read() == b"abc"


class Death(BaseException):
    """As when the hub is killed: nothing gets to handle it."""


def test_work_that_kills_the_hub_is_given_up_after_three_starts(owner, monkeypatch):
    read = mock.Mock(side_effect=Death)
    monkeypatch.setattr(importing, "read", read)
    with pytest.raises(Death):
        lifecycle.bring(owner.user, owner.upload(b"q,a\n1,2\n"), "", Mapping(), False, {})
    for _ in range(6):
        claims.lapse_all(timezone.now())
        with suppress(Death):
            chores.find_missed()
    dataset = Dataset.objects.get()
    assert (read.call_count, dataset.state) == (3, "failed") and "stopped 3 times" in dataset.reason


def test_outages_are_no_tries(owner, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(importing, "read", mock.Mock(side_effect=StorageAway))
        owner.dataset()
        for _ in range(6):
            claims.lapse_all(timezone.now())
            with pytest.raises(StorageAway):
                chores.find_missed()
    caplog.clear()
    claims.lapse_all(timezone.now())
    chores.find_missed()
    assert Dataset.objects.get().state == "ready"


def test_one_owners_imports_leave_threads_for_others(owner, outsider, monkeypatch):
    begun, go_on, read = queue.Queue(), threading.Event(), importing.read

    def held(dataset, source):
        begun.put(dataset.owner_id)
        assert dataset.owner_id != owner.user.pk or go_on.wait(PATIENCE)
        return read(dataset, source)

    monkeypatch.setattr(importing, "read", held)
    monkeypatch.setattr(
        importing.import_dataset, "soon", lambda dataset: importing.import_dataset.submit(dataset.pk)
    )
    try:
        for number in range(8):
            owner.dataset(name=f"{number}.csv")
        theirs = outsider.dataset()["id"]
        wait_for(lambda: Dataset.objects.get(pk=theirs).state == "ready")
        assert sorted(begun.get(timeout=PATIENCE) for _ in range(3)) == [owner.user.pk] * 2 + [
            outsider.user.pk
        ]
        assert begun.empty()
    finally:
        go_on.set()
    wait_for(lambda: not Dataset.objects.exclude(state="ready").exists() and not Claim.objects.exists())


def test_owners_take_turns_at_a_free_thread():
    pool, order, go_on, done = FairPool(1), [], threading.Event(), threading.Event()
    pool.submit(Task("first", 1, {}, go_on.wait))
    for key, owner in [("a", 1), ("b", 1), ("a", 1), ("c", 2), ("d", 2)]:
        pool.submit(Task(key, owner, {}, partial(order.append, key)))
    pool.submit(Task("last", 1, {}, done.set))
    go_on.set()
    assert done.wait(PATIENCE) and order == ["c", "a", "d", "b"]
