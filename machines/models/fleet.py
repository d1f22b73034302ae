from datetime import timedelta
from functools import cached_property
from typing import Self

from django.conf import settings
from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.timesince import timeuntil

from nodeagent.protocol.messages import Inventory
from webapp.accounts.models import OwnedQuerySet, User


class Kind(models.TextChoices):
    SHELL = "shell"
    COLAB = "colab"
    KAGGLE = "kaggle"
    MODAL = "modal"
    OUTSIDE = "outside"  # where an owner's own script runs; it has no agent, and takes no jobs


JOINING_KINDS = [kind for kind in Kind if kind != Kind.OUTSIDE]


class JoinCodeQuerySet(OwnedQuerySet["JoinCode"]):
    def usable(self) -> Self:
        """Those in an owner's hands: a launch keeps its code to itself."""
        unspent = models.Q(reusable=True) | models.Q(machine=None)
        return self.filter(unspent, revoked_at=None, expires_at__gt=timezone.now(), launch=None)


class JoinCode(models.Model):
    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    kind = models.CharField(max_length=16, choices=Kind)
    name = models.CharField(max_length=60, blank=True)
    reusable = models.BooleanField()  # each use rejoins as the same machine, and ends its earlier token
    machine = models.ForeignKey("Machine", models.CASCADE, null=True, related_name="codes")
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()
    revoked_at = models.DateTimeField(null=True)

    objects = JoinCodeQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name or f"{self.kind} code {self.pk}"

    @property
    def lasts_text(self) -> str:
        return timeuntil(self.expires_at + timedelta(minutes=1), depth=2)


class MachineQuerySet(OwnedQuerySet["Machine"]):
    def active(self) -> Self:
        return self.filter(revoked_at=None, owner__is_active=True)

    def listed(self) -> Self:
        return self.exclude(kind=Kind.OUTSIDE)

    def listed_to(self, user: User) -> Self:
        """Another owner's shared machine is listed, and no more: `find` does not give it."""
        return (self.visible_to(user) | self.filter(shared=True)).active().listed()

    def by_name(self, owner: User) -> dict[str, "Machine"]:
        """Those that this owner's jobs may use, by the name that the owner knows each by."""
        found = self.active().listed().filter(models.Q(owner=owner) | models.Q(shared=True))
        named = found.select_related("owner")
        return {each.name if each.owner == owner else f"{each.owner}/{each.name}": each for each in named}

    def with_devices(self) -> Self:
        devices = models.Prefetch("devices", Device.objects.select_related("attempt__job"))
        return self.select_related("owner").prefetch_related(devices)

    def with_last_line(self) -> Self:
        newest = MachineLine.objects.filter(machine=models.OuterRef("pk")).order_by("-pk")
        return self.annotate(last_line=models.Subquery(newest.values("text")[:1]))


class Machine(models.Model):
    owner = models.ForeignKey(User, models.CASCADE, related_name="machines")
    name = models.CharField(max_length=64)
    kind = models.CharField(max_length=16, choices=Kind)
    digest = models.CharField(max_length=64, unique=True)
    paused = models.BooleanField(default=False)
    shared = models.BooleanField(default=False)  # it takes everyone's jobs
    trusted = models.BooleanField(default=False)  # by staff, to report its sittings honestly
    price = models.FloatField(null=True)  # for an hour of the whole machine
    leaves_at = models.DateTimeField(null=True)  # its time limit, where that is known
    launched_for = models.BigIntegerField(null=True)  # it takes only this job, and those that follow from it
    created_at = models.DateTimeField(auto_now_add=True)
    revoked_at = models.DateTimeField(null=True)
    set_up_failed = models.BooleanField(default=False)  # as its node script said last

    # From its newest heartbeat.
    seen_at = models.DateTimeField(null=True)
    connection = models.CharField(max_length=32, blank=True)  # empty while it has no socket
    instance = models.CharField(max_length=32, blank=True)
    agent = models.CharField(max_length=64, blank=True)
    beat = models.BigIntegerField(default=0)
    leaving = models.BooleanField(default=False)
    inventory = models.JSONField(default=dict)

    objects = MachineQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "name"], condition=models.Q(revoked_at=None), name="one_machine_of_a_name"
            )
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("machine", args=[self.pk])

    @cached_property
    def stock(self) -> Inventory:
        return Inventory(**self.inventory)

    @property
    def online(self) -> bool:
        recently = timezone.now() - timedelta(seconds=settings.LEASE_SECONDS / 2)
        return bool(self.connection and self.seen_at and self.seen_at > recently)

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        if not self.online:
            if self.set_up_failed:
                return "failed"
            joining = not self.seen_at and timezone.now() - self.created_at < timedelta(hours=1)
            return "joining" if joining else "offline"
        if self.paused:
            return "paused"
        if any(device.attempt_id for device in self.devices.all()):
            return "busy"
        return "expired" if self.hours_left == 0 else "idle"

    @property
    def hours_left(self) -> float | None:
        return max(0, (self.leaves_at - timezone.now()).total_seconds() / 3600) if self.leaves_at else None

    @property
    def bills_while_paused(self) -> bool:
        return self.paused and hasattr(self, "launch") and self.launch.can_stop


class Device(models.Model):
    machine = models.ForeignKey(Machine, models.CASCADE, related_name="devices")
    key = models.CharField(max_length=16)
    name = models.CharField(max_length=200)
    total_mib = models.IntegerField()
    free_mib = models.IntegerField()
    offered = models.BooleanField(default=True)
    keep_free_mib = models.PositiveIntegerField(default=0)
    # One column, so one attempt. It stays set after the attempt has ended, until the machine lets go.
    attempt = models.ForeignKey("machines.Attempt", models.SET_NULL, null=True, related_name="+")

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["machine", "key"], name="one_device_of_a_key")]

    def __str__(self) -> str:
        return self.key

    @property
    def used_mib(self) -> int:
        return self.total_mib - self.free_mib

    @property
    def is_gpu(self) -> bool:
        return self.key != "cpu"


class MachineLine(models.Model):
    """A line of a machine's own log. Only the newest are kept."""

    machine = models.ForeignKey(Machine, models.CASCADE, related_name="lines")
    at = models.DateTimeField(auto_now_add=True)
    text = models.TextField()

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.text
