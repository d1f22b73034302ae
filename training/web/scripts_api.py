"""The routes that only an owner's own script calls."""

from django.utils import timezone
from ninja import Router

from machines.web.auth import AttemptAuth, FromAttempt
from nodeagent.protocol.outside import Material, Progress, Receipt, Script, Welcome
from training.models import Round
from training.outside import material, scripts
from webapp.accounts.auth import SignedIn

router = Router(tags=["your own script"])


@router.post("scripts", response=Welcome)
def begin_script(request: SignedIn, script: Script) -> Welcome:
    return scripts.begin(request.auth, script, timezone.now())


@router.put("rounds/{int:pk}/material")
def declare_material(request: SignedIn, pk: int, new: Material) -> None:
    material.declare(request.auth, Round.objects.reach(request, pk, owners=True), new)


@router.post("node/attempt/events", response=Receipt, auth=AttemptAuth())
def add_events(request: FromAttempt, progress: Progress) -> Receipt:
    return scripts.hear(request.auth, progress, timezone.now())
