"""What an owner does with an endpoint, and who may have the hub call which address."""

import asyncio
import re
import time
from datetime import datetime, timedelta

from django.db import connection, transaction
from django.db.models import Q
from django.http import Http404

from machines import vault
from nodeagent.protocol.errors import Refusal, at_field
from training.asking.calling import Caller, Completion, Trouble
from training.models import AllowedService, Endpoint
from training.models.askings import Model
from training.models.endpoints import PREFIX
from training.options import NewEndpoint
from training.projects import NAME
from webapp.accounts.models import User

MOST = 50
NO_PRICES = "A cost cap needs the prices of {}. Store it again with them."
PORTS = {"http": 80, "https": 443}
TEST_PAUSE = timedelta(seconds=2)
TEST_SECONDS = 25  # a command waits 30 for the hub


def address_of(url: str) -> str:
    """Its scheme, host and port, by the parser that will connect there. No refusal repeats the URL."""
    from httpx2 import URL, InvalidURL

    try:
        parts = URL(url)
        host, port = parts.raw_host.decode(), parts.port or PORTS[parts.scheme]
    except (InvalidURL, KeyError, UnicodeError):
        host, port = "", 0
    if not (re.fullmatch(r"[\w.:-]{1,253}", host) and 0 < port < 2**16):
        raise Refusal("Give the service's base URL, such as https://api.openai.com/v1.")
    if parts.userinfo or "?" in url or "#" in url:
        raise Refusal("The URL takes no user, password, ? or #. A key is given apart from it.")
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def require_allowed(owner: User, url: str) -> None:
    address = address_of(url)
    if not (owner.is_staff or AllowedService.objects.filter(address=address).exists()):
        raise Refusal(f"Staff have not allowed {address} on this hub. Ask them to add it in the admin.", 403)


@transaction.atomic
def store(owner: User, new: NewEndpoint) -> Endpoint:
    """One of the same name is replaced. It keeps its key if none is given, unless its URL changes."""
    name, key = new.name.removeprefix(PREFIX), new.key.strip().removeprefix("Bearer ")
    url = new.url.strip().rstrip("/").removesuffix("/chat/completions")
    if not NAME.fullmatch(name):
        raise Refusal("A name has at most 60 letters, digits, dots, dashes and underscores.", field="name")
    with at_field("url"):
        require_allowed(owner, url)
    if not re.fullmatch(r"[!-~]*", key):
        raise Refusal("A key has no spaces or accents. Paste the key alone.", field="key")
    if (new.price_in is None) != (new.price_out is None):
        raise Refusal("Give both prices, or neither.", field="price_in")
    User.objects.select_for_update(no_key=True).get(pk=owner.pk)
    own = Endpoint.objects.owned_by(owner)
    if own.exclude(name=name).count() >= MOST:
        raise Refusal(f"An owner may have {MOST} endpoints. Remove one first.")
    endpoint = own.filter(name=name).first() or Endpoint(owner=owner, name=name)
    if key or endpoint.url != url:
        endpoint.sealed_key = key and vault.seal(key)
    endpoint.url, endpoint.model, endpoint.tested_at, endpoint.problem = url, new.model.strip(), None, ""
    endpoint.price_in, endpoint.price_out = new.price_in, new.price_out
    endpoint.save()
    return endpoint


def find(owner: User, name: str) -> Endpoint:
    """Its owner's alone, even from staff."""
    if found := Endpoint.objects.owned_by(owner).filter(name=name.removeprefix(PREFIX)).first():
        return found
    raise Http404(f"There is no endpoint {name}.")


def usable(owner_id: int, model: Model) -> Endpoint:
    """The endpoint that `model` was made from, if it is still the same and may still be called."""
    same = Endpoint.objects.filter(owner=owner_id, name=model.endpoint, url=model.url, model=model.served)
    if not (endpoint := same.select_related("owner").first()):
        raise Refusal(
            f"{model.name} has been removed or changed. To go on, store it again with the URL {model.url} "
            f"and the model {model.served}.",
            409,
        )
    if not endpoint.owner.is_active:
        raise Refusal(f"The account of {endpoint.owner} is not active.", 403)
    require_allowed(endpoint.owner, endpoint.url)
    return endpoint


def key_of(endpoint: Endpoint) -> str:
    return endpoint.sealed_key and vault.unseal(endpoint.sealed_key, f"the key of {endpoint}")


def caller(endpoint: Endpoint) -> Caller:
    return Caller(endpoint.url, endpoint.model, key_of(endpoint))


def test(endpoint: Endpoint, now: datetime) -> str:
    """One short chat, since not every service lists its models. Says how it went."""
    require_allowed(endpoint.owner, endpoint.url)
    row = Endpoint.objects.filter(pk=endpoint.pk)
    if not row.filter(Q(tested_at=None) | Q(tested_at__lte=now - TEST_PAUSE)).update(tested_at=now):
        raise Refusal("It was tested a moment ago. Wait a few seconds.", 429)
    service, began = caller(endpoint), time.monotonic()
    if not connection.in_atomic_block:
        connection.close()  # back to the pool, while the service takes its time
    try:
        completion = asyncio.run(greet(service))
    except Trouble as trouble:
        row.update(problem=str(trouble))
        raise Refusal(str(trouble), 409) from None
    row.update(problem="")
    uncounted = " It does not count tokens, so costs are estimates." if completion.estimated else ""
    return f"{endpoint} answered in {time.monotonic() - began:.1f} s.{uncounted}"


async def greet(service: Caller) -> Completion:
    try:
        return await service.greet(TEST_SECONDS)
    finally:
        await service.close()
