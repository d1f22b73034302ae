"""Holds a project's sittings and answers to its classes or its schema."""

from collections.abc import Iterable

from django.db import transaction

from machines import wake
from nodeagent.protocol import scorers, shapes
from nodeagent.protocol.errors import Refusal, at_field
from nodeagent.protocol.shapes import Shape
from training.asking import briefs
from training.exams import indexing, sittings
from training.models import Dataset, Project
from training.options import Holding


def hold(project: Project, given: Holding) -> Shape:
    """With neither classes nor a schema, they are those of its newest round: its teacher's, or its data's."""
    if given.off:
        return store(project, Shape(), grows=False)
    shape, grows = briefs.shape_in(given.choices, given.json_schema), False
    if not shape and (round := project.rounds.first()):
        shape = Shape(choices=round.teacher.choices, json_schema=round.teacher.json_schema)
        if grows := not shape:
            shape = Shape(choices=classes_of([], Dataset.objects.filter(rounds__project=project).distinct()))
    if not shape:
        raise Refusal("The project's answers are not classes. Give the classes or a schema.", field="choices")
    if shape.json_schema:
        with at_field("json_schema"):
            shapes.require_usable(shape.json_schema)
    return store(project, shape, grows)


def grow(project: Project, datasets: list[Dataset]) -> None:
    """Or a round could never give an answer that it has just been taught."""
    if (
        project.shape_grows
        and (found := classes_of(project.shape.choices, datasets)) != project.shape.choices
    ):
        store(project, Shape(choices=found), grows=True)


def classes_of(known: list[str], datasets: Iterable[Dataset]) -> list[str]:
    spellings = {scorers.normalise(name): name for name in known}
    for row in indexing.examples(each for each in datasets if each.file and each.findings.classes):
        if name := indexing.last_words(row).strip():
            spellings.setdefault(scorers.normalise(name), name)
    return list(spellings.values())


@transaction.atomic
def store(project: Project, shape: Shape, grows: bool) -> Shape:
    project = Project.objects.select_for_update(no_key=True).get(pk=project.pk)
    project.shape, project.shape_grows = shape, grows
    project.save(update_fields=["shape", "shape_grows"])
    sittings.have_live_sit(project)
    wake.owner(project.owner_id)
    return shape
