from django.db import models

from training.models.rounds import Round
from webapp.accounts.models import User


class Tuning(models.Model):
    """A job of OpenAI's fine-tuning API. It becomes a round once its files have been read."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    asked = models.JSONField()
    files = models.ManyToManyField("training.Dataset", related_name="+")  # those that were still being read
    waits = models.BooleanField(default=True, db_index=True)  # for its files
    round = models.OneToOneField(Round, models.CASCADE, null=True, related_name="+")
    error = models.TextField(blank=True)  # why it has no round; without one, it was cancelled
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"ftjob-{self.pk}"
