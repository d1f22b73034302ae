"""Values that the hub must use again, and so cannot hash: they are encrypted under a key derived from
SECRET_KEY, so that the database alone, or a copy of it, gives none away."""

import base64

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.utils.crypto import salted_hmac

from nodeagent.protocol.errors import Refusal


def seal(text: str) -> str:
    return _fernet().encrypt(text.encode()).decode()


def unseal(sealed: str, what: str) -> str:
    """`what` names the value in the refusal, as in "your Modal token"."""
    try:
        return _fernet().decrypt(sealed).decode()
    except InvalidToken:
        raise Refusal(
            f"The hub cannot read {what}, because its secret key has changed since. "
            "Store it again, or have staff put the earlier key back.",
            409,
        ) from None


def _fernet() -> Fernet:
    key = salted_hmac("roundhouse.vault", "", settings.SECRET_KEY, algorithm="sha256").digest()
    return Fernet(base64.urlsafe_b64encode(key))
