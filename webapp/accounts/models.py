import uuid
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import AbstractUser
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import OperationalError, models
from django.http import Http404
from django.utils import timezone

from nodeagent.protocol.errors import Refusal
from webapp.accounts import secrets

M = TypeVar("M", bound=models.Model)


class User(AbstractUser):
    """Staff may do all that the admin offers; the hub has no finer permissions."""

    quota_gib = models.FloatField(
        "storage quota (GiB)",
        null=True,
        blank=True,
        validators=[MinValueValidator(0), MaxValueValidator(2**30)],
        help_text="The hub's default, if left empty. 0 is no limit.",
    )

    @classmethod
    def ensure(cls, name: str, staff: bool = False) -> "User":
        """A user who is made this way has no password until `changepassword` gives them one."""
        try:
            cls(username=name).clean_fields(exclude=["password"])
        except ValidationError as error:
            raise Refusal(error.messages[0]) from error
        user = cls.objects.get_or_create(username=name, defaults={"password": make_password(None)})[0]
        if staff and not user.is_staff:
            user.is_staff = True
            user.save(update_fields=["is_staff"])
        return user

    @property
    def quota_bytes(self) -> int | None:
        gib = settings.QUOTA_GIB if self.quota_gib is None else self.quota_gib
        return round(gib * 2**30) if gib else None

    @property
    def used_bytes(self) -> int:
        logs = self.jobs.aggregate(size=models.Sum("log_bytes"))["size"] or 0
        requests = self.projects.aggregate(size=models.Sum("serving__kept_bytes"))["size"] or 0
        return self.files.used_bytes() + logs + requests

    def has_perm(self, perm: str, obj: Any = None) -> bool:
        return self.is_active and self.is_staff

    def has_module_perms(self, app_label: str) -> bool:
        return self.has_perm(app_label)


class OwnedQuerySet(models.QuerySet[M]):
    """Who may see a row is decided here, for pages, the API and sockets alike."""

    owner_field = "owner"

    def visible_to(self, user: User) -> Self:
        return self.all() if user.is_staff else self.owned_by(user)

    def owned_by(self, user: User) -> Self:
        return self.filter(**{self.owner_field: user})

    def find(self, user: User, pk: int) -> M:
        """Another owner's row is as absent as one that never was."""
        if row := self.visible_to(user).filter(pk=pk).first():
            return row
        raise Http404(f"There is no {self.model._meta.verbose_name} {pk}.")


class Token(models.Model):
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    used_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    def note_use(self) -> None:
        """To the minute, so that reading is not a write each time."""
        now = timezone.now()
        if not self.used_at or now - self.used_at > timedelta(minutes=1):
            with suppress(OperationalError):  # reading must work on a full disk
                type(self)._base_manager.filter(pk=self.pk).update(used_at=now)


class ApiToken(Token):
    owner = models.ForeignKey(User, models.CASCADE, related_name="tokens")

    objects = OwnedQuerySet["ApiToken"].as_manager()

    class Meta:
        ordering = ["pk"]
        verbose_name = "API token"

    @classmethod
    def mint(cls, owner: User, name: str) -> str:
        token = secrets.make("rht")
        cls.objects.create(owner=owner, name=name, digest=secrets.digest(token))
        return token

    @classmethod
    def use(cls, token: str) -> "ApiToken | None":
        tokens = cls.objects.filter(owner__is_active=True, digest=secrets.digest(token))
        if found := tokens.select_related("owner").first():
            found.note_use()
        return found


class InvitationQuerySet(models.QuerySet["Invitation"]):
    def usable(self) -> Self:
        """An invitation is worth no more than its maker's present word."""
        return self.filter(expires_at__gt=timezone.now(), maker__is_active=True, maker__is_staff=True)


class Invitation(models.Model):
    """A link that makes one account. Using it deletes it."""

    maker = models.ForeignKey(User, models.CASCADE, related_name="+")
    note = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    objects = InvitationQuerySet.as_manager()

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.note


class Tries(models.Model):
    """How often something has been tried of late. It is in the database, so that every process counts."""

    key = models.CharField(max_length=64, primary_key=True)
    count = models.IntegerField(default=0)
    until = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.key


class Hub(models.Model):
    """The one row of settings that change while the hub runs."""

    uid = models.UUIDField(default=uuid.uuid4)  # machines know a hub by this, so its address may change
    public_url = models.CharField(max_length=300, blank=True)
    tunnel_url = models.CharField(max_length=300, blank=True)
    swept_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.address or str(self.uid)

    @classmethod
    def get(cls) -> "Hub":
        return cls.objects.get_or_create(pk=1)[0]

    @classmethod
    def set(cls, **fields: Any) -> None:
        cls.objects.filter(pk=cls.get().pk).update(**fields)

    @property
    def address(self) -> str:
        return self.tunnel_url or self.public_url or settings.PUBLIC_URL


class Submission(models.Model):
    """A form that a browser has sent. See `webapp.submissions`."""

    key = models.CharField(max_length=64, primary_key=True)
    at = models.DateTimeField(db_index=True)  # when it arrived, and then when it was answered
    location = models.TextField(blank=True)  # where it led; empty until it is answered
    sealed_answer = models.TextField(blank=True)  # for a second click; it may hold a secret, so it soon goes

    def __str__(self) -> str:
        return self.location

    @classmethod
    def prune(cls, now: datetime) -> None:
        cls.objects.filter(at__lt=now - timedelta(minutes=1)).exclude(sealed_answer="").update(
            sealed_answer=""
        )
        cls.objects.filter(at__lt=now - 2 * timedelta(seconds=settings.SESSION_COOKIE_AGE)).delete()
