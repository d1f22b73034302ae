"""Template filters for numbers and turns. Each number has its unit, and what is unknown is a dash."""

import re

from django import template
from django.forms import BoundField
from django.utils.text import capfirst

from nodeagent.protocol import units
from nodeagent.protocol.rows import answer_text
from training.exams import choices
from training.models import Exam, Project
from training.models.endpoints import PREFIX
from training.readers import Bar

register = template.Library()
for function in (
    units.mib,
    units.size,
    units.duration,
    units.percent,
    units.number,
    units.count,
    units.money,
    units.price,
    answer_text,
):
    register.filter(function.__name__, function)


@register.filter
def score(value: units.Amount, exam: Exam | None) -> str:
    return units.score(value, exam.scoring.unit if exam else "")


register.filter("judge_agreement", choices.agreement)
register.filter("access", Project.access)


@register.filter
def capital(label: str) -> str:
    """An endpoint's name stays as it is typed."""
    return label if label.startswith(PREFIX) else capfirst(label)


@register.filter
def any_filled(fields: list[BoundField]) -> bool:
    """Whether a folded part of a form has something that its reader should see."""
    return any(field.value() or field.errors for field in fields)


@register.filter
def without_flags(sentence: str) -> str:
    """For a sentence that also serves the command line, shown beside the form that stands for its flags."""
    return re.sub(r" \(--[a-z, -]+\)", "", sentence)


@register.filter
def tallest(bars: list[Bar]) -> int:
    return max(bar.count for bar in bars)
