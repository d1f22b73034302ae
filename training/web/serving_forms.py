"""The forms of a project's Serving tab."""

from typing import Any

from django import forms

from machines.launchers import preconditions
from machines.models import Machine
from training.chat import serving
from training.models import Endpoint, Project, Schedule, Serving
from training.options import NewSchedule

PERCENTS = ("max_error", "check_share")


class ReplicasForm(forms.Form):
    machines = forms.MultipleChoiceField(
        required=False, widget=forms.CheckboxSelectMultiple, help_text="Each gets one replica."
    )
    replicas = forms.IntegerField(required=False, help_text="On any of your machines, if none is ticked.")
    gives_way = forms.BooleanField(required=False, label="Give way to a round that does not fit beside it")
    accept_shared = forms.BooleanField(
        required=False,
        label="The owner of a shared machine that I tick may read my app's requests and answers",
    )

    def __init__(self, data: Any, project: Project) -> None:
        now = serving.of(project)
        super().__init__(data, initial=vars(now), label_suffix="")
        known = list(dict.fromkeys([*Machine.objects.by_name(project.owner), *now.machines]))
        self.fields["machines"].choices = [(name, name) for name in known]  # type: ignore[attr-defined]
        if not any("/" in name for name in known):
            del self.fields["accept_shared"]


class RouteForm(forms.Form):
    teacher = forms.ChoiceField(required=False)
    route = forms.ChoiceField(choices=Serving.Route.choices)
    max_error = forms.FloatField(
        label="Most error (%)", min_value=0.01, max_value=50, help_text="Of all requests, when it is sure."
    )
    check_share = forms.FloatField(
        label="Random checks (%)", min_value=0.1, max_value=100, help_text="These then go to both."
    )
    daily_cap = forms.FloatField(label="Teacher's daily cap", required=False)
    fallback = forms.ChoiceField(label="When the teacher is capped or down", choices=Serving.Fallback.choices)
    keep_days = forms.IntegerField(label="Keep requests (days)", help_text="With 0, none are kept.")
    masks = forms.BooleanField(label="Mask e-mail addresses and phone numbers in them", required=False)

    def __init__(self, data: Any, project: Project) -> None:
        now = serving.of(project)
        initial = vars(now) | {name: round(100 * getattr(now, name), 6) for name in PERCENTS}
        super().__init__(data, initial=initial | {"teacher": str(now.teacher or "")}, label_suffix="")
        known = [(str(each), f"{each} ({each.model})") for each in Endpoint.objects.owned_by(project.owner)]
        self.fields["teacher"].choices = [("", "None"), *known]  # type: ignore[attr-defined]

    @property
    def has_endpoints(self) -> bool:
        return len(self.fields["teacher"].choices) > 1  # type: ignore[attr-defined]


class ScheduleForm(forms.Form):
    cron = forms.CharField(label="When", help_text="As in cron: 0 3 * * * is at three each night.")
    min_rows = forms.IntegerField(label="Fewest new labels")
    student = forms.CharField(required=False, help_text="The project's, if empty.")
    max_cost = forms.FloatField(label="Cost cap for a round", required=False)
    hours = forms.FloatField(label="Deadline (hours)", required=False)
    launch = forms.ChoiceField(label="Launch a machine", required=False)

    def __init__(self, data: Any, project: Project) -> None:
        self.now = now = Schedule.objects.filter(project=project).first()
        initial = (
            vars(now) | now.options if now else {"cron": "0 3 * * *", "min_rows": NewSchedule().min_rows}
        )
        super().__init__(data, initial=initial, label_suffix="")
        self.fields["launch"].choices = [("", "No"), *preconditions.choices()]  # type: ignore[attr-defined]


class TokenForm(forms.Form):
    name = forms.CharField()
    per_minute = forms.IntegerField(label="Requests a minute")
