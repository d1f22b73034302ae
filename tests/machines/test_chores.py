from django.db import OperationalError
from django.utils import timezone

from machines import chores
from machines.files import store
from machines.models import Claim, StoredFile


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
