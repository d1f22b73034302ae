"""When a user or a session changes, their open sockets look again at whether they may stay open."""

from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from machines import wake
from webapp.accounts.models import User


@receiver(post_save, sender=User)
def user_saved(instance: User, **_: Any) -> None:
    wake.user(instance.pk)
    if not instance.is_active:
        for pk in instance.machines.filter(revoked_at=None).values_list("pk", flat=True):
            wake.machine(pk)


@receiver(post_delete, sender=Session)  # `user_logged_out` comes too early: the session still exists
def session_ended(instance: Session, **_: Any) -> None:
    if user_id := instance.get_decoded().get(SESSION_KEY):
        wake.user(int(user_id))
