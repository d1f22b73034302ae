from contextlib import closing, suppress
from datetime import timedelta
from unittest import mock

import pytest
from django.utils import timezone

from machines import tasks
from machines.fleet import joining
from machines.fleet.presence import Dismissal
from machines.models import Launch
from tests.support import platforms
from tests.support.stand_in import StandIn, gpu
from webapp.accounts.models import Hub


class World:
    """An owner, a platform and the machines on it, with a clock that the test moves."""

    def __init__(self, owner, name, platform):
        self.owner, self.name, self.platform = owner, name, platform
        self.ahead, self.machines = timedelta(), {}

    def launch(self, **how):
        return Launch.objects.get(pk=self.owner.api("POST", "launches", {"platform": self.name, **how})["id"])

    def train(self, project="colours", **options):
        options = {"launch": self.name, "hours": 1, "no_exam": True, "no_gguf": True} | options
        round = self.owner.train(project, **options)
        self.wait()
        return round

    def price(self, price):
        self.owner.api("PATCH", "budget", {"prices": {f"{self.name}:T4": price}})

    def join(self, free=15000):
        """The newest run becomes a machine, by the code that the platform was sent."""
        run = self.platform.runs[-1]
        with mock.patch.object(joining, "mint", return_value=(None, run.code)):
            self.machines[run.name] = machine = StandIn(self.owner, gpus=[gpu(free=free)])
        self.wait()
        return machine

    def wait(self, seconds=0, times=1):
        """As a real agent does, a machine beats while its run lasts, and exits when it is dismissed."""
        for _ in range(times):
            self.ahead += timedelta(seconds=seconds)
            for run in self.platform.alive():
                try:
                    with suppress(KeyError):
                        self.machines[run.name].beat()
                except Dismissal:
                    run.end("failed")
            tasks.sweep()

    def settle(self):
        self.wait(31, times=3)
        assert not self.platform.alive() and not Launch.objects.open().exists()

    def newest(self):
        return Launch.objects.first()


@pytest.fixture(scope="package")
def fakes():
    with closing(platforms.Modal()) as modal, closing(platforms.Kaggle()) as kaggle:
        yield {"modal": modal, "kaggle": kaggle}


@pytest.fixture
def world_on(owner, fakes, settings, monkeypatch, caplog):
    def make(name):
        world, real = World(owner, name, fakes[name]), timezone.now
        world.platform.reset()
        monkeypatch.setattr(timezone, "now", lambda: real() + world.ahead)
        owner.api("PUT", f"credentials/{name}", {"values": world.platform.credentials})
        return world

    settings.KAGGLE_URL = fakes["kaggle"].url
    monkeypatch.setenv("MODAL_SERVER_URL", fakes["modal"].url)
    Hub.set(public_url=platforms.PUBLIC_URL)
    yield make
    assert not [each for each in caplog.get_records("call") if each.exc_info]


@pytest.fixture(params=["modal", "kaggle"])
def each_world(request, world_on):
    return world_on(request.param)


@pytest.fixture
def world(world_on):
    """For what is the same on every platform."""
    return world_on("modal")
