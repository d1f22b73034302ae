"""What the views of every form share: errors at their fields, and the answer that shows a new secret."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django import forms
from django.http import Http404, HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.cache import add_never_cache_headers
from pydantic import BaseModel, ValidationError

from nodeagent.protocol.errors import Refusal

M = TypeVar("M", bound=BaseModel)
# By the type of pydantic's error, and filled in from its context.
SENTENCES = {
    "greater_than": "Give a number above {gt:,g}.",
    "greater_than_equal": "Give {ge:,g} or more.",
    "less_than": "Give a number below {lt:,.0f}.",
    "less_than_equal": "Give {le:,.0f} or less.",
    "string_too_long": "Use at most {max_length:,} characters.",
    "string_pattern_mismatch": "This has a character that cannot be used here.",
    "too_long": "Give at most {max_length:,}.",
    "too_short": "Give at least {min_length:,}.",
}
GONE = {"invalid_choice": "What was chosen here is no longer there. Choose again."}


class ShowsSecret(HttpResponse):
    """Every other form that acts redirects. A secret is never stored, so only this answer can show it."""


def show_secret(request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
    response = ShowsSecret(render_to_string(template, context, request))
    add_never_cache_headers(response)
    return response


@contextmanager
def errors_at_fields(form: forms.BaseForm) -> Iterator[None]:
    """Puts what is refused within it on the form, for the view to show again."""
    try:
        yield
    except (Refusal, Http404) as refusal:
        field = getattr(refusal, "field", "")
        form.add_error(field if field in form.fields else None, str(refusal))
    except ValidationError as error:
        for problem in error.errors():
            field = str(problem["loc"][0])
            form.add_error(field if field in form.fields else None, sentence_for(problem))


def sentence_for(problem: Any) -> str:
    known = SENTENCES.get(problem["type"])
    return known.format(**problem["ctx"]) if known else f"{problem['msg']}."


def validated(shape: type[M], **fields: Any) -> M:
    """For the fields beside a button, as `cleaned` is."""
    try:
        return shape(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(sentence_for(problem), field=str(problem["loc"][0])) from None


def cleaned(form: forms.BaseForm) -> dict[str, Any]:
    """For the few fields beside a button, which have no page of their own to be shown on again."""
    for field, errors in form.errors.items():
        raise Refusal(f"{form[field].label}: {errors[0]}", field=field)
    return form.cleaned_data
