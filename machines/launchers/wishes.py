"""Checks that an owner's wish for a launch can be met, before anything is recorded."""

import ipaddress
from urllib.parse import urlsplit

from machines.launchers import credentials
from machines.launchers.platforms import Wish, cards
from machines.models import Budget
from nodeagent.protocol.errors import Refusal
from webapp.accounts import address
from webapp.accounts.models import Hub, User

NO_PRICE = (
    "A cost cap needs a price, and you have set none for {wish}. Set it on the Machines page, under "
    "Platforms, or with `roundhouse machines budget --price PLATFORM:GPU=PRICE`."
)


def check(owner: User, platform: str, gpu: str = "", gpus: int = 1) -> tuple[str, float | None]:
    """Returns the wish as a job's needs hold it, and the price of its hour. `platform` may name the GPU."""
    wish = Wish.parse(f"{platform}:{gpu}" if gpu else platform)
    if gpus > wish.count:
        wish = Wish.parse(f"{wish.card}:{gpus}")
    require_means(owner.pk, wish)
    return str(wish), wish.price(Budget.of(owner.pk).prices)


def choices() -> list[tuple[str, str]]:
    return [(str(wish), f"{wish.label} ({wish.gpu.gigabytes} GB)") for wish in cards()]


def require_means(owner_id: int, wish: Wish) -> None:
    public_address()
    credentials.read(owner_id, wish.platform)
    if not Budget.of(owner_id).hours:
        raise Refusal("Your daily cap on launched hours is 0. Raise it on the Machines page first.", 409)


def public_address() -> str:
    url = Hub.get().address
    if not url or address.is_loopback(url) or is_private(urlsplit(url).hostname or ""):
        why = f"{url} is not a public address" if url else "it has no public URL"
        raise Refusal(
            f"A launched machine could not reach this hub: {why}. "
            "Start the hub with --tunnel, or have staff set its public URL on the Machines page.",
            409,
        )
    return url


def is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".home.arpa"))
