from typing import Self

from django.db import models
from django.utils import timezone

from training.models.rounds import Round
from webapp.accounts.models import OwnedQuerySet, User


class AllowedService(models.Model):
    """Staff's list of where the hub may send. It holds for notifications and for endpoints."""

    address = models.CharField(
        max_length=300,
        unique=True,
        help_text="For notifications, such as slack://, ntfys://ntfy.sh, jsons://hooks.example.org:8443 or "
        "mailtos://smtp.example.org:587. For endpoints, such as https://api.openai.com or "
        "http://10.0.0.5:11434. The hub will connect there for any owner.",
    )

    class Meta:
        ordering = ["address"]

    def __str__(self) -> str:
        return self.address


class DestinationQuerySet(OwnedQuerySet["Destination"]):
    def allowed(self) -> Self:
        return self.filter(service__in=AllowedService.objects.values("address"), owner__is_active=True)


class Destination(models.Model):
    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    name = models.CharField(max_length=60, blank=True)
    service = models.CharField(max_length=300)  # the part of its URL that is no secret
    sealed_url = models.TextField()

    # The topics that it wants.
    done = models.BooleanField("A round is done", default=True)
    failed = models.BooleanField("A round fails, or stops without being asked to", default=True)
    waiting = models.BooleanField("A round waits for a machine, or its script goes silent", default=True)
    declined = models.BooleanField("Staff decline a promotion", default=True)
    requested = models.BooleanField("Someone asks for a promotion", default=True)

    created_at = models.DateTimeField(auto_now_add=True)
    tried_at = models.DateTimeField(null=True)
    problem = models.TextField(blank=True)  # with the newest try

    objects = DestinationQuerySet.as_manager()

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.name or self.service

    @property
    def topics(self) -> list[str]:
        wanted = [topic for topic in ("done", "failed", "waiting", "declined") if getattr(self, topic)]
        return [*wanted, "promotions"] if self.requested and self.owner.is_staff else wanted


class Notice(models.Model):
    """Something that happened to a round. Its row is what keeps it from being announced twice."""

    class Occasion(models.TextChoices):
        ENDED = "ended"
        WAITING = "waiting"
        REQUESTED = "requested"
        DECLINED = "declined"
        DRIFTED = "drifted"

    round = models.ForeignKey(Round, models.CASCADE, related_name="notices")
    occasion = models.CharField(max_length=16, choices=Occasion)
    at = models.DateTimeField()  # when it happened
    title = models.TextField()
    body = models.TextField()
    topic = models.CharField(max_length=16, blank=True)  # a field of `Destination`; empty if it is no news

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["round", "occasion", "at"], name="one_notice_of_an_occasion")
        ]

    def __str__(self) -> str:
        return self.title


class Delivery(models.Model):
    """A notice that a destination has yet to get."""

    notice = models.ForeignKey(Notice, models.CASCADE, related_name="+")
    destination = models.ForeignKey(Destination, models.CASCADE, related_name="+")
    tries = models.IntegerField(default=0)
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"{self.notice} to {self.destination}"
