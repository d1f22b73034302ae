"""A project's Exams and Members tabs."""

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import redirect, render

from training import members
from training.exams import guards, versions
from training.models import Member, Project
from training.options import Sharing
from training.web.forms import datasets_for
from webapp.accounts.auth import SignedIn
from webapp.forms import GONE, cleaned, errors_at_fields, validated


class GuardForm(forms.Form):
    guard = forms.CharField(label="Name", widget=forms.TextInput({"placeholder": "old-intents"}))
    dataset = forms.TypedChoiceField(coerce=int, error_messages=GONE)


class VersionForm(forms.Form):
    use = forms.IntegerField(min_value=1, max_value=2**31 - 1)


class MemberForm(forms.Form):
    user = forms.CharField(label="Username", widget=forms.TextInput({"autocapitalize": "none"}))
    role = forms.ChoiceField(choices=Member.Role.choices)
    requests = forms.BooleanField(label="Also share the kept requests", required=False)


@login_required
def exams_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk)
    if "use" in request.POST:
        exam = versions.use(project, cleaned(VersionForm(request.POST))["use"])
        messages.success(request, f"Rounds now sit version {exam.version}.")
        return redirect("exams", pk)
    if name := request.POST.get("remove"):
        guards.remove(project, name)
        messages.success(request, f"{name} is no longer a guard.")
        return redirect("exams", pk)
    form = GuardForm(request.POST or None, label_suffix="")
    choices = [("", "Choose…"), *((each.pk, each) for each in datasets_for(request.user, project))]
    form.fields["dataset"].choices = choices  # type: ignore[attr-defined]
    if form.is_valid():
        with errors_at_fields(form):
            guard = guards.put(
                request.user, project, form.cleaned_data["guard"], form.cleaned_data["dataset"]
            )
            messages.success(
                request, f"Rounds must not get worse on the {guard.row_count:,} rows of {guard}."
            )
            return redirect("exams", pk)
    exams = versions.versions_of(project).annotate(sat=Count("sittings", Q(sittings__figures__isnull=False)))
    context = {"project": project, "form": form, "exams": exams.order_by("-version")[:200]}
    return render(request, "projects/exams.html", context | {"present": project.present_exams})


@login_required
def members_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.find(request.user, pk)
    if name := request.POST.get("remove"):
        members.share(request.user, project, validated(Sharing, user=name, role="none"))
        messages.success(request, f"{name} is no longer a member of {project.name}.")
        return redirect("projects") if name == request.user.username else redirect("members", pk)
    project.access(request.user).require(manages=request.method == "POST")
    form = MemberForm(request.POST or None, label_suffix="")
    if form.is_valid():
        with errors_at_fields(form):
            if member := members.share(request.user, project, Sharing(**form.cleaned_data)):
                messages.success(request, f"{project.name} is shared with {member.user}, as {member.role}.")
            return redirect("members", pk)
    context = {"project": project, "form": form, "members": project.members.select_related("user")}
    return render(request, "projects/members.html", context)
