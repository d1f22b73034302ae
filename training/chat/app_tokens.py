"""Tokens for apps: each can only chat with one project and send feedback, so many times a minute."""

import logging
import math
import time
from dataclasses import dataclass

from django.core.cache import cache
from django.db import transaction
from django.db.models import QuerySet
from redis import RedisError

from nodeagent.protocol.errors import Refusal
from training.chat import names, repeated
from training.models import AppToken, Project
from training.options import NewAppToken
from webapp.accounts import secrets
from webapp.accounts.models import User

logger = logging.getLogger(__name__)
PREFIX = "rha"
MOST = 50


class TooMany(Refusal):
    status = 429
    retry_after = 0


@dataclass(frozen=True)
class Caller:
    """Whoever is at /v1/. An app acts for its project's owner."""

    user: User
    app: AppToken | None = None
    on_a_page: bool = False  # the playground asks the adapter itself, whatever the route

    def project(self, model: str) -> Project:
        """An app may go on naming the model that it used before it came here."""
        if not self.app:
            return names.project_of(self.user, model)
        own, (name, colon, _) = self.app.project, model.partition(":")
        if name in (own.name, str(own)):
            if colon:
                raise Refusal(f"An app's token can ask only what is live, as {own.name}.", 403)
        elif not model.isprintable() or names.lookup(self.user, name):
            raise names.NoSuchModel(f"This token can chat only with {own.name}.")
        return own


@transaction.atomic
def mint(project: Project, new: NewAppToken) -> tuple[AppToken, str]:
    Project.objects.lock(project.pk)
    if project.tokens.count() >= MOST:
        raise Refusal(f"A project may have {MOST} tokens. Revoke one first.")
    secret = secrets.make(PREFIX)
    return project.tokens.create(digest=secrets.digest(secret), **new.model_dump()), secret


def use(secret: str) -> Caller | None:
    def query() -> QuerySet[AppToken]:
        tokens = AppToken.objects.filter(digest=digest, project__owner__is_active=True)
        return tokens.select_related(*(f"project__{each}" for each in names.RELATED))

    digest = secrets.digest(secret)
    if not (token := next(iter(repeated.fetch(("app", digest), query)), None)):
        return None
    token.note_use()
    count(token, time.time())
    return Caller(token.project.owner, token)


def count(token: AppToken, now: float) -> None:
    key = f"app-{token.digest[:16]}-{int(now // 60)}"
    try:
        used = 1 if cache.add(key, 1, 120) else cache.incr(key)
    except (RedisError, ValueError) as error:  # an app must not fail for want of a counter
        logger.warning("A rate limit is not counted: %s", error)
        return
    if used > token.per_minute:
        refusal = TooMany(f"This token may make {token.per_minute:,} requests a minute.")
        refusal.retry_after = math.ceil(60 - now % 60)
        raise refusal
