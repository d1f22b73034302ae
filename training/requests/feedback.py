"""Thumbs and corrections. A person's count at once, and an app's once a person has accepted them."""

from django.db import transaction
from django.db.models import QuerySet

from nodeagent.protocol.errors import Refusal
from training.models import KeptRequest, Project, Serving
from training.options import Feedback
from training.readers.secrets import has_secret
from training.requests import keeping
from webapp.accounts.models import User

State = KeptRequest.Feedback


@transaction.atomic
def give(request: KeptRequest, given: Feedback, user: User | None) -> KeptRequest:
    """With no user, it is an app's. A correction says that the answer was not good."""
    correction = given.correction
    turn = keeping.turn_of(correction if isinstance(correction, dict) else {"content": correction.strip()})
    if correction and not turn:
        raise Refusal(
            "A correction is a text, or an assistant's message with words or calls.", field="correction"
        )
    if given.good is None and not turn:
        raise Refusal("Say whether the answer was good, or give a correction.", field="correction")
    Project.objects.lock(request.project_id)
    request = KeptRequest.objects.get(pk=request.pk)
    if not user and request.feedback == State.ACCEPTED:
        raise Refusal("Someone in the project has reviewed this request already.", 409)
    text = keeping.written(turn, Serving.objects.get(project=request.project_id).masks)
    grown = len(text.encode()) - len(request.correction.encode())
    if request.size + grown > keeping.MOST_BYTES:
        raise Refusal("A request may take at most 1 MiB with its correction.", 413)
    request.good, request.correction, request.size = bool(given.good) and not turn, text, request.size + grown
    request.feedback, request.accepted_by = State.ACCEPTED if user else State.WAITING, user
    request.fresh |= bool(user)
    request.has_secret |= has_secret(text)
    request.save()
    keeping.grow(request.project_id, grown)
    return request


def accept(chosen: QuerySet[KeptRequest], user: User) -> int:
    return chosen.filter(feedback=State.WAITING).update(feedback=State.ACCEPTED, accepted_by=user, fresh=True)


def reject(chosen: QuerySet[KeptRequest]) -> int:
    """Nothing is left of it, nor of a secret that only its correction had."""
    waiting = chosen.filter(feedback=State.WAITING)
    for request in list(waiting.exclude(correction="")):
        freed, texts = (
            len(request.correction.encode()),
            (request.asked, request.teacher_answer, request.adapter_answer),
        )
        left = {
            "correction": "",
            "size": request.size - freed,
            "has_secret": request.has_secret and any(map(has_secret, texts)),
        }
        if waiting.filter(pk=request.pk, correction=request.correction).update(**left):
            keeping.grow(request.project_id, -freed)
    return waiting.update(feedback=State.NONE, good=None)
