"""A project's members see the datasets that its rounds and trials have used, and those of its requests.
They count as heeded, so that an old one cannot undo a correction."""

from typing import Any

from django.db import migrations


def fill(apps: Any, editor: Any) -> None:
    datasets = apps.get_model("training", "Dataset").objects.using(editor.connection.alias)
    uses = [f"{name}__project" for name in ("rounds", "trials", "examined_rounds", "examined_trials")]
    pairs = {pair for use in (*uses, "requests_of") for pair in datasets.values_list("pk", use) if pair[1]}
    through = datasets.model.projects.through
    through.objects.using(editor.connection.alias).bulk_create(
        through(dataset_id=dataset, project_id=project) for dataset, project in sorted(pairs)
    )
    for project in apps.get_model("training", "Project").objects.using(editor.connection.alias):
        project.heeded = list(project.data.order_by("pk").values_list("pk", flat=True))
        project.save(update_fields=["heeded"])


class Migration(migrations.Migration):
    dependencies = [("training", "0011_objectives_and_teams")]
    operations = [migrations.RunPython(fill)]
