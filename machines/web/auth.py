"""How the API knows a machine, and the attempt that it speaks for."""

from django.conf import settings
from django.http import HttpRequest
from django.utils import timezone
from ninja.security import HttpBearer

from machines.models import Attempt, JoinCode, Machine
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import ATTEMPT_HEADER, ATTEMPT_OVER
from webapp.accounts import tries
from webapp.accounts.secrets import digest


class FromMachine(HttpRequest):
    auth: Machine


class FromAttempt(HttpRequest):
    auth: Attempt


class MachineAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Machine | None:
        return Machine.objects.active().filter(digest=digest(token)).first()


class AttemptAuth(HttpBearer):
    """A machine's token reaches only what belongs to an attempt that it holds now."""

    def authenticate(self, request: HttpRequest, token: str) -> Attempt | None:
        number = request.headers.get(ATTEMPT_HEADER, "")
        if not (number.isdecimal() and (machine := MachineAuth().authenticate(request, token))):
            return None
        attempt = machine.attempts.select_related("job").filter(pk=int(number[:18])).first()
        if not attempt or attempt.state == Attempt.State.ENDED:
            raise Refusal(f"The attempt is over. {attempt.reason if attempt else ''}".strip(), ATTEMPT_OVER)
        return attempt


def limit_guesses(token: str, code: str) -> None:
    """Only a join that names nothing the hub knows is counted, so strangers keep no machine out."""
    if not (Machine.objects.filter(digest=digest(token)) or JoinCode.objects.filter(digest=digest(code))):
        tries.take("join", settings.JOIN_TRIES, "joins with codes that the hub does not know", timezone.now())
