"""Links by which staff let someone make an owner's account."""

from datetime import timedelta

from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from nodeagent.protocol.errors import Refusal
from webapp.accounts import secrets
from webapp.accounts.models import Invitation, User

LASTS = timedelta(days=7)
GONE = "This invitation has been used, has expired or was revoked. Ask the hub's staff for another."


def mint(maker: User, note: str) -> str:
    """Returns the link's path, which is not kept."""
    secret = secrets.make("rhi", bits=128)
    Invitation.objects.filter(expires_at__lte=timezone.now()).delete()
    Invitation.objects.create(
        maker=maker, note=note, digest=secrets.digest(secret), expires_at=timezone.now() + LASTS
    )
    return reverse("invitation", args=[secret])


def find(secret: str) -> Invitation:
    if not (found := Invitation.objects.usable().filter(digest=secrets.digest(secret)).first()):
        raise Refusal(GONE, 404)
    return found


@transaction.atomic
def accept(invitation: Invitation, user: User) -> User:
    if not Invitation.objects.filter(pk=invitation.pk).delete()[0]:  # of two at once, one deletes it
        raise Refusal(GONE, 404)
    user.save()
    return user
