from datetime import timedelta

from django.contrib.sessions.models import Session
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.utils import timezone

from machines import tasks
from machines.files import retention, store
from machines.jobs.retention import prune_logs
from machines.models import StoredFile
from nodeagent.protocol.events import Log
from tests.support.stand_in import StandIn


def days(count):
    return timezone.now() + timedelta(days=count)


def test_only_files_that_nothing_refers_to_are_pruned(owner):
    owner.train()
    used = set(StoredFile.objects.all())
    stray = StoredFile.objects.get(pk=owner.upload(b"never used"))
    retention.prune_unreferenced(days(0))
    assert stray.is_there
    retention.prune_unreferenced(days(2))
    assert set(StoredFile.objects.all()) == used
    assert not stray.is_there


def test_a_file_that_never_got_its_row_is_pruned_and_another_hubs_is_not(owner):
    owner.upload(b"whole")
    owner.api(
        "PUT", f"uploads/{owner.api('POST', 'uploads', {'name': 'a', 'size': 9})['id']}?offset=0", b"half"
    )
    orphan = store.write([b"its writer was killed"])[0]
    foreign = default_storage.save(f"ab/{'ab' * 16}.00000000", ContentFile(b"another hub's"))
    retention.prune_orphans(days(0))
    assert default_storage.exists(orphan)
    retention.prune_orphans(days(2))
    assert not default_storage.exists(orphan)
    assert list(map(default_storage.exists, [foreign, *StoredFile.objects.paths()])) == [True] * 3


def test_an_old_jobs_output_lines_go_and_its_chart_stays(owner, settings):
    round, machine = owner.train(no_exam=True), StandIn(owner)
    machine.take()
    machine.send(Log(text="a library's warning"))
    machine.steps(1, 3)

    def log_after(count):
        prune_logs(days(count))
        return [line["text"] for line in owner.api("GET", f"rounds/{round.pk}/log")["lines"]]

    assert "a library's warning" in log_after(999)  # it still runs
    machine.finish_training()
    assert "a library's warning" in log_after(179)
    settings.KEEP_LOG_DAYS = 0
    assert "a library's warning" in log_after(999)
    settings.KEEP_LOG_DAYS = 180
    log = log_after(181)
    assert "a library's warning" not in log and "deleted after 180 days" in log[-1]
    assert log_after(182) == log
    assert len(owner.api("GET", f"rounds/{round.pk}/chart")["loss"]) == 3


def test_a_step_that_fails_does_not_block_the_next(owner, monkeypatch, caplog):
    Session.objects.update(expire_date=days(-1))
    monkeypatch.setattr(retention, "prune_orphans", lambda now: 1 / 0)
    tasks.tidy_deeply()
    assert not Session.objects.exists() and "ZeroDivisionError" in caplog.text
    caplog.clear()
