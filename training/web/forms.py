"""The forms for a new round and a new trial. Their limits are those of `training.options`."""

from typing import Any, TypeVar

from django import forms
from django.db.models import Q, QuerySet
from pydantic import BaseModel

from machines.launchers import preconditions
from machines.models import Machine
from nodeagent.protocol.errors import Refusal
from training.exams import holdout
from training.models import Dataset, Project, Round
from training.models.askings import Brief
from training.options import MOST_RATES, NewRound
from webapp.accounts.models import User
from webapp.forms import GONE

T = TypeVar("T", bound=BaseModel)
METHODS = {
    "": "LoRA",
    "qlora": "QLoRA, for a small card",
    "full": "Full fine-tuning",
    "scratch": "From scratch",
}
OBJECTIVES = {
    "": "What the data is for",
    "sft": "Examples (SFT)",
    "dpo": "Pairs of a better and a worse answer (DPO)",
    "kto": "Answers rated good or bad (KTO)",
    "reward": "Rewards for its own answers (GRPO)",
}
USUAL_RATES = 4
ROWS_OF = {"dpo": "pairs", "kto": "rated answers"}
PRECISIONS = {"": "What suits the card", "bf16": "bf16", "fp16": "fp16", "fp32": "fp32"}


def is_id(value: object) -> bool:
    return str(value).isascii() and str(value).isdecimal() and len(str(value)) < 19


def number_in(text: str) -> int:
    """Zero, which names nothing, for anything else or more than a column holds."""
    return int(text) if is_id(text) and int(text) < 2**31 else 0


def datasets_for(user: User, project: Project | None) -> QuerySet[Dataset]:
    """Their own and the project's, and for staff its owner's."""
    own = Q(owner=user) | (Q(projects=project) | Q(owner=project.owner) if project else Q())
    ready = Dataset.objects.visible_to(user).filter(state=Dataset.State.READY)
    return ready.filter(pk__in=Dataset.objects.filter(own).values("pk"))[:200]


def number(
    name: str, label: str, help_text: str = "", placeholder: str = "", whole: bool = True
) -> forms.Field:
    default = NewRound.model_fields[name].default
    attrs = {"placeholder": placeholder or ("" if default is None else f"{default:g}")}
    field = forms.IntegerField if whole else forms.FloatField
    return field(label=label, required=False, help_text=help_text, widget=forms.NumberInput(attrs))


def model_field(help_text: str, required: bool = False) -> forms.Field:
    attrs = {
        "list": "endpoints",
        "placeholder": "endpoint:NAME",
        "autocomplete": "off",
        "autocapitalize": "none",
    }
    return forms.CharField(required=required, widget=forms.TextInput(attrs), help_text=help_text)


class Lines(forms.CharField):
    def __init__(self, help_text: str, label: str | None = None) -> None:
        widget = forms.Textarea({"rows": 3})
        super().__init__(label=label, required=False, max_length=200_000, widget=widget, help_text=help_text)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")  # a browser sends every line end so


class TeacherForm(forms.Form):
    teacher = model_field("One of your endpoints, or a Hugging Face model that your machines run.", True)
    instruction = Lines("What the teacher is told before each prompt. The student never sees it.")
    choices = Lines("Optional, one to a line. Any other answer is tried again, then left out.", "Classes")
    json_schema = Lines("Optional, in place of classes: what each answer must fit.", "JSON schema")


def told(teacher: Brief) -> dict[str, Any]:
    """What fills a `TeacherForm`."""
    given = teacher.model_dump(include={"instruction", "json_schema"})
    return given | {"teacher": str(teacher), "choices": "\n".join(teacher.choices)}


class JudgeForm(forms.Form):
    judge = model_field(
        "A model that marks free text. Another judge or rubric makes a new version of the exam."
    )
    rubric = Lines("What earns each mark from 1 to 5. If empty, it is how right and complete the answer is.")


class MaterialForm(JudgeForm):
    project = forms.CharField(
        help_text="What the model is for, in a word. A new name makes a new project.",
        widget=forms.TextInput({"list": "projects", "placeholder": "support-intents", "autocomplete": "off"}),
    )
    datasets = forms.TypedMultipleChoiceField(coerce=int, required=False, widget=forms.CheckboxSelectMultiple)
    system = Lines(
        "Optional. It goes before every row, in place of its own, and stays with the adapter.",
        "System prompt",
    )
    exam = forms.TypedChoiceField(coerce=int, required=False, empty_value=None)
    exam_rows = number("exam_rows", "Exam rows", placeholder="about a tenth")

    # Shown once the hub has asked.
    replace_exam = forms.BooleanField(label="Replace the exam", required=False)

    def __init__(self, user: User, project: Project | None, data: Any, **kwargs: Any) -> None:
        super().__init__(data, label_suffix="", **kwargs)
        self.existing = project
        ready = Dataset.objects.visible_to(user).filter(state=Dataset.State.READY)
        named = [pk for pk in [*(self["datasets"].value() or []), self["exam"].value()] if is_id(pk)]
        listed = {*datasets_for(user, project), *ready.filter(pk__in=named)}
        choices = [
            (each.pk, f"{each} · {each.findings.kept:,} {ROWS_OF.get(each.findings.objective, 'rows')}")
            for each in sorted(listed, key=lambda each: -each.pk)
        ]
        own = "The project's own" if project and project.exam else "Drawn from the data"
        self.choose("datasets", choices)
        self.choose("exam", [("", own), *choices])

    def choose(self, name: str, choices: list[tuple[Any, str]]) -> None:
        self.fields[name].choices = choices  # type: ignore[attr-defined]
        self.fields[name].error_messages |= GONE

    def request(self, model: type[T]) -> T:
        values = {name: value for name, value in self.cleaned_data.items() if name != "replace_exam"}
        new = model(
            **{name: value for name, value in values.items() if value not in (None, "") or name == "system"}
        )
        source = Dataset.objects.filter(pk=values["exam"]).first()
        replaced = self.existing and holdout.would_replace(
            self.existing, source, "", Brief(), values["exam_rows"]
        )
        objective = values.get("objective") or (
            source and isinstance(new, NewRound) and source.findings.objective
        )
        if (
            replaced
            and not holdout.is_of_pairs(source, objective or "sft")
            and not self.cleaned_data["replace_exam"]
        ):
            raise Refusal(
                f"{source} would replace version {replaced} of the project's exam, for later rounds too. "
                "Scores on the two cannot be compared. Tick the box to go on, or choose the project's own.",
                field="replace_exam",
            )
        return new


class RoundForm(MaterialForm, TeacherForm):
    teacher = model_field("A model that sits the exam too, to show how close the adapter comes.")
    instruction = Lines("Left empty, the teacher is told what it was when it labelled this data.")
    margin = number("margin", "Margin", "How far below it is good enough: 0.02 is two points.", "0.05", False)
    student = forms.CharField(
        required=False,
        widget=forms.TextInput({"autocomplete": "off"}),
        help_text="Any Hugging Face model, or a folder on the machine. On a CPU, take a small one.",
    )
    name = forms.CharField(
        required=False, max_length=100, help_text="Optional, to tell it from other rounds."
    )
    config = Lines(
        "Paste a round's config to repeat it. Its student, data and system prompt are then used.",
        "Config (TOML)",
    )
    parent = forms.TypedChoiceField(label="Start from", coerce=int, required=False, empty_value=None)
    search = forms.BooleanField(
        label="Search for the best rate",
        required=False,
        help_text="Short runs at several rates, on all free machines. The best finishes the round.",
    )
    rates = forms.IntegerField(
        label="Rates to try",
        required=False,
        min_value=2,
        max_value=MOST_RATES,
        widget=forms.NumberInput({"placeholder": USUAL_RATES}),
    )
    no_exam = forms.BooleanField(label="Sit no exam", required=False)
    method = forms.ChoiceField(required=False, choices=METHODS)
    objective = forms.ChoiceField(label="Learn from", required=False, choices=OBJECTIVES)
    beta = number("beta", "Beta (DPO and KTO)", whole=False)
    samples = number("samples", "Answers to a prompt (GRPO)")
    precision = forms.ChoiceField(required=False, choices=PRECISIONS)
    thinking = forms.BooleanField(label="Train on the rows' reasoning, and answer with it", required=False)
    no_gguf = forms.BooleanField(label="Make no GGUF of the adapter", required=False)
    epochs = number("epochs", "Epochs", placeholder="while it improves", whole=False)
    max_steps = number("max_steps", "Most steps")
    batch_size = number("batch_size", "Examples a step")
    lr = number("lr", "Learning rate", placeholder="suits the student", whole=False)
    rank = number("rank", "LoRA rank")
    max_length = number("max_length", "Maximum length (tokens)")
    seed = number("seed", "Seed")
    validation_rows = number("validation_rows", "Validation rows", placeholder="a twentieth")
    machine = forms.ChoiceField(required=False)
    gpu_memory = number("gpu_memory", "GPU memory (MiB)", placeholder="estimated")
    launch = forms.ChoiceField(label="Launch a machine", required=False)
    gpus = number("gpus", "GPUs")
    max_cost = number("max_cost", "Cost cap", placeholder="none", whole=False)
    checkpoint_every = number("checkpoint_every", "Checkpoint every (s)", whole=False)
    hours = number("hours", "Deadline (hours)", placeholder="none", whole=False)
    fit = forms.BooleanField(label="Shorten the schedule to end within the deadline", required=False)
    allow_cpu = forms.BooleanField(label="May continue on a CPU after a GPU is lost", required=False)

    def __init__(self, user: User, project: Project | None, data: Any, **kwargs: Any) -> None:
        super().__init__(user, project, data, **kwargs)
        machines = Machine.objects.by_name(project.owner if project else user)
        self.choose("machine", [("", "Any"), *((name, name) for name in machines)])
        self.choose("launch", [("", "No"), *preconditions.choices()])
        named = filter(is_id, [self["parent"].value()])
        trained = Round.objects.visible_to(user).exclude(adapter=None)
        adapters = dict.fromkeys(
            [*trained.filter(pk__in=list(named)), *(trained.filter(project=project)[:100] if project else [])]
        )
        self.choose(
            "parent", [("", "The bare student"), *((each.pk, f"The adapter of {each}") for each in adapters)]
        )

    def clean(self) -> None:
        if self.cleaned_data.get("config"):  # these come filled in, or say no by being empty
            for name in [
                n for n, value in self.cleaned_data.items() if value is False and n != "replace_exam"
            ]:
                del self.cleaned_data[name]
            self.cleaned_data |= {"student": "", "system": None, "datasets": []}
        rates = self.cleaned_data.pop("rates", None) or USUAL_RATES
        self.cleaned_data["search"] = rates if self.cleaned_data.get("search") else None
        chosen = Dataset.objects.filter(pk__in=self.cleaned_data.get("datasets", []))
        if self.cleaned_data.get("teacher") and (
            text := next((d for d in chosen if d.can_be_labelled), None)
        ):
            self.add_error(
                "teacher", f"{text} has no answers. Label it on its own page, which shows the cost first."
            )

    def groups(self) -> list[tuple[str, list[forms.BoundField]]]:
        folded = {
            "Exam": "exam exam_rows no_exam judge rubric",
            "Teacher": "teacher margin instruction choices json_schema",
            "Recipe": "name objective method parent epochs max_steps batch_size lr rank max_length "
            "validation_rows precision seed beta samples thinking no_gguf",
            "Machine, time and cost": "machine launch gpus gpu_memory checkpoint_every hours max_cost fit "
            "allow_cpu",
            "Repeat a round": "config",
        }
        return [(title, [self[name] for name in names.split()]) for title, names in folded.items()]


class TrialForm(MaterialForm):
    students = forms.CharField(
        widget=forms.Textarea(
            {"rows": 3, "placeholder": "HuggingFaceTB/SmolLM2-360M-Instruct\nQwen/Qwen3-0.6B"}
        ),
        help_text="One to a line. An adapter is round:12 or live, and an endpoint is endpoint:NAME.",
    )
    train_steps = forms.IntegerField(
        label="Short round (steps)",
        required=False,
        help_text="Optional. Bare students often score zero on a private task; 50 steps tell them apart.",
    )

    guard = forms.ChoiceField(
        required=False, help_text="Sit this in place of the exam, which stays as it is."
    )

    def __init__(self, user: User, project: Project | None, data: Any, **kwargs: Any) -> None:
        super().__init__(user, project, data, **kwargs)
        self.guards = [each.guard for each in project.guards.all()] if project else []
        self.choose("guard", [("", "None"), *((name, name) for name in self.guards)])

    def clean(self) -> None:
        if self.cleaned_data.get("guard"):  # the newest data comes ticked
            self.cleaned_data["datasets"] = []

    def clean_students(self) -> list[str]:
        return [line.strip() for line in self.cleaned_data["students"].splitlines() if line.strip()]

    def groups(self) -> list[tuple[str, list[forms.BoundField]]]:
        return [
            (
                "Exam",
                [
                    self[name]
                    for name in ("exam", "exam_rows", "judge", "rubric", *["guard"][: len(self.guards)])
                ],
            )
        ]


class ShortRoundForm(forms.Form):
    steps = forms.IntegerField(min_value=1, max_value=100_000)
