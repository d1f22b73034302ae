"""The staff admin. It shows and filters; whatever it changes goes through the same functions as the pages."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldBooleanSwitchWidget

from machines.admin import ReadOnlyAdmin
from machines.models import Job
from nodeagent.protocol.errors import Refusal
from training import promotions
from training.asking import endpoints
from training.exams import evidence, sittings
from training.exports import making
from training.models import AllowedService, Candidate, Destination, Project, Promotion, Round, Trial
from training.notifications import services
from training.rounds import control, log

OF_PROJECT = ("project__owner__username", "project__name")


def link(url: str, text: str) -> str:
    return format_html('<a class="text-primary-600 dark:text-primary-500" href="{}">{}</a>', url, text)


def round_action(name: str, description: str, act: Callable[[Round, Any], object]) -> Callable[..., None]:
    def action(model_admin: admin.ModelAdmin, request: HttpRequest, rounds: QuerySet[Round]) -> None:
        for round in rounds:
            try:
                act(round, request.user)
            except Refusal as refusal:
                messages.error(request, str(refusal))
            else:
                messages.success(request, f"{description}: {round}.")

    action.__name__ = name
    return admin.action(description=description)(action)


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(state.value, state.label) for state in Job.State]

    def queryset(self, request: HttpRequest, rounds: Any) -> QuerySet[Round]:
        return rounds.in_state(self.value()) if self.value() else rounds


@admin.register(Round)
class RoundAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "project", "student", "state", "score", "compared", "created_at"]
    list_filter = [StateFilter, "verdict", "project__owner", "student"]
    list_per_page = 40
    show_full_result_count = False
    search_fields = ["=id", "project__name", "project__owner__username", "student"]
    named_by, numbered = OF_PROJECT, {"round": "pk"}
    fields = ["project", "started_by", "student", "state", "score", "compared", "evidence", "chart_and_log"]
    fields += ["revision", "chosen"]
    actions = [
        round_action("stop", "Stop", lambda round, _: control.stop(round)),
        round_action("resume", "Resume", lambda round, _: control.resume(round)),
        round_action("export", "Export", lambda round, _: making.ensure(round, making.DEFAULT_QUANT)),
    ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Round]:
        return super().get_queryset(request).with_status()

    @admin.display(description="Options")
    def chosen(self, round: Round) -> str:
        return ", ".join(
            f"{name} {value}" for name, value in round.options.model_dump(exclude_defaults=True).items()
        )

    def state(self, round: Round) -> str:
        return round.status.state

    def score(self, round: Round) -> str:
        return (
            f"{round.exam.scoring.show(round.sitting.score)} on {round.exam}"
            if round.exam and round.sitting
            else "–"
        )

    @admin.display(description="Verdict")
    def compared(self, round: Round) -> str:
        return round.verdict_text or "–"

    def evidence(self, round: Round) -> str:
        return (
            link(reverse("promotion", args=[round.pk]), "Review and promote")
            if round.has_finished_adapter
            else "–"
        )

    @admin.display(description="Loss and log")
    def chart_and_log(self, round: Round) -> str:
        lines = log.before(round.jobs, log.end(round.jobs)).lines[-200:]
        return render_to_string("admin/_round.html", {"round": round, "lines": lines})


@admin.register(Candidate)
class CandidateAdmin(RoundAdmin):
    list_display = ["__str__", "project", "score", "gate", "request_note", "requested_at", "evidence"]
    list_filter = ["project__owner"]
    ordering = ["requested_at"]
    actions = [
        round_action(
            "decline", "Decline, with no reason", lambda round, user: promotions.decline(user, round)
        )
    ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Round]:
        return super().get_queryset(request).exclude(requested_at=None)

    @admin.display(description="Verdict now")
    def gate(self, round: Round) -> str:
        verdict = evidence.verdict_now(round)
        return "sitting the exam" if verdict.pending else f"{verdict.verdict}, against {verdict.rival}"


@admin.register(Trial)
class TrialAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "project", "state", "exam", "train_steps", "created_at"]
    list_filter = ["project__owner", "created_at"]
    search_fields = ["=id", "project__name", "project__owner__username", "entries__student"]
    named_by, numbered = OF_PROJECT, {"trial": "pk"}
    fields = ["project", "state", "exam", "train_steps", "reason", "outcome", "students"]

    def students(self, trial: Trial) -> str:
        return render_to_string("admin/_ranking.html", {"trial": trial})

    def get_queryset(self, request: HttpRequest) -> QuerySet[Trial]:
        return super().get_queryset(request).with_entries()


@admin.register(Promotion)
class PromotionAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "project", "by", "at", "gate", "reason"]
    list_filter = ["project__owner", "project", "rollback", "overridden", "by"]
    list_select_related = ["project__owner", "round", "by"]
    search_fields = ["project__name", "project__owner__username", "reason"]
    named_by, numbered = OF_PROJECT, {"round": "round"}
    fields = ["project", "round", "by", "at", "gate", "reason", "checks"]

    def gate(self, promotion: Promotion) -> str:
        return "–" if promotion.rollback else "overridden" if promotion.overridden else "passed"

    @admin.display(description="Evidence")
    def checks(self, promotion: Promotion) -> str:
        return render_to_string("admin/_evidence.html", {"verdict": promotion.evidence})


class ProjectForm(forms.ModelForm):
    promotes_itself = forms.BooleanField(
        required=False,
        widget=UnfoldBooleanSwitchWidget,
        help_text="A scheduled round that passes the gate goes live in your name. All tries against one live "
        "adapter share one 5% chance of a false promotion, and sit only on trusted machines.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["promotes_itself"] = bool(self.instance.promoter_id)


@admin.register(Project)
class ProjectAdmin(ReadOnlyAdmin):
    form = ProjectForm
    list_display = ["__str__", "student", "live", "min_groups", "alpha"]
    list_select_related = ["owner", "live__round__job"]
    search_fields = ["name", "owner__username"]
    named_by = ("owner__username", "name")
    readonly_fields = ["owner", "name", "student", "live"]
    fields = [*readonly_fields, "min_groups", "alpha", "min_class_rows", "trusted_only", "promotes_itself"]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True

    def save_model(self, request: HttpRequest, project: Project, form: Any, change: bool) -> None:
        project.promoter_id = request.user.pk if form.cleaned_data["promotes_itself"] else None
        changed = ["promoter" if name == "promotes_itself" else name for name in form.changed_data]
        project.save(update_fields=changed)  # the rest may have moved on since it was read
        if {"promoter", "trusted_only"} & set(changed):
            sittings.have_live_sit(Project.objects.get(pk=project.pk))


class AllowedServiceForm(forms.ModelForm):
    def clean_address(self) -> str:
        address = self.cleaned_data["address"].lower()
        try:
            if address.startswith(("http://", "https://")):
                return endpoints.address_of(address)
            services.check_address(address)
        except Refusal as refusal:
            raise forms.ValidationError(str(refusal)) from refusal
        return address


@admin.register(AllowedService)
class AllowedServiceAdmin(ModelAdmin):
    form = AllowedServiceForm
    list_display = ["address", "destinations"]

    def destinations(self, service: AllowedService) -> int:
        return Destination.objects.filter(service=service.address).count()
