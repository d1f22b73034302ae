"""The page on which a person chooses between two answers, without knowing whose they are."""

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render

from nodeagent.protocol import scorers
from training.exams import choices, evidence
from training.models import Sitting
from webapp.accounts.auth import SignedIn
from webapp.forms import cleaned

SAVED = {"left": "You chose the first.", "right": "You chose the second.", "neither": "You chose neither."}


class ChoiceForm(forms.Form):
    row = forms.IntegerField()
    side = forms.CharField()


@login_required
def choose_page(request: SignedIn, pk: int, other: int) -> HttpResponse:
    mine, theirs = (Sitting.objects.reach(request, each) for each in (pk, other))
    exam = evidence.require_same_exam(mine, theirs)
    pair = choices.Pair.of(mine, theirs, request.user)
    if request.method == "POST":
        if "undo" in request.POST:
            pair.undo()
        else:
            pair.choose(**cleaned(ChoiceForm(request.POST)))
        messages.success(request, SAVED.get(request.POST.get("side", ""), "Your last choice is undone."))
        return redirect("choose", pk, other)
    rows, made = pair.rows(), set(pair.made().values_list("row", flat=True))
    context = {"sitting": mine, "other": theirs, "exam": exam, "made": len(made), "total": len(rows)}
    if (row := next((row for row in rows if row not in made), None)) is not None:
        first, second = pair.shown(row)
        context |= {
            "row": row,
            "turns": exam.rows[row]["messages"],
            "references": scorers.references(exam.rows[row]),
        }
        context["sides"] = [
            ("left", "First", "1", "ArrowLeft", first),
            ("right", "Second", "2", "ArrowRight", second),
        ]
    return render(request, "projects/choose.html", context)
