import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Claim",
            fields=[
                ("key", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("until", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Budget",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("daily_hours", models.FloatField(null=True)),
                ("prices", models.JSONField(default=dict)),
                (
                    "owner",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
                ("title", models.CharField(max_length=300)),
                ("url", models.CharField(blank=True, max_length=300)),
                ("spec", models.JSONField(default=dict)),
                ("needs", models.JSONField(default=dict)),
                ("priority", models.SmallIntegerField(default=0)),
                ("ready", models.BooleanField(default=True)),
                ("briefing", models.IntegerField(default=0)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("done", "Done"),
                            ("failed", "Failed"),
                            ("stopped", "Stopped"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=16,
                    ),
                ),
                ("cause", models.CharField(blank=True, max_length=32)),
                ("reason", models.TextField(blank=True)),
                ("stop_cause", models.CharField(blank=True, max_length=32)),
                ("seconds_allowed", models.FloatField(null=True)),
                ("cost_allowed", models.FloatField(null=True)),
                ("first_attempt", models.IntegerField(default=1)),
                ("handled", models.BooleanField(db_index=True, default=True)),
                ("events_count", models.BigIntegerField(default=0)),
                ("latest", models.JSONField(default=dict)),
                ("checkpoint_step", models.IntegerField(null=True)),
                ("summary", models.JSONField(default=dict)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.IntegerField()),
                ("devices", models.JSONField()),
                ("price", models.FloatField(null=True)),
                (
                    "state",
                    models.CharField(
                        choices=[("live", "Live"), ("lapsed", "Lapsed"), ("ended", "Ended")],
                        db_index=True,
                        default="live",
                        max_length=16,
                    ),
                ),
                ("outcome", models.CharField(blank=True, max_length=16)),
                ("cause", models.CharField(blank=True, max_length=32)),
                ("reason", models.TextField(blank=True)),
                ("started_at", models.DateTimeField()),
                ("seen_at", models.DateTimeField()),
                ("expires_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField(null=True)),
                ("events_count", models.BigIntegerField(default=0)),
                ("first_step", models.IntegerField(null=True)),
                ("last_step", models.IntegerField(null=True)),
                ("progressed", models.BooleanField(default=False)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="attempts",
                        to="machines.job",
                    ),
                ),
            ],
            options={
                "ordering": ["number"],
            },
        ),
        migrations.CreateModel(
            name="JoinCode",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("shell", "Shell"),
                            ("colab", "Colab"),
                            ("kaggle", "Kaggle"),
                            ("modal", "Modal"),
                            ("outside", "Outside"),
                        ],
                        max_length=16,
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=60)),
                ("reusable", models.BooleanField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("expires_at", models.DateTimeField()),
                ("revoked_at", models.DateTimeField(null=True)),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Machine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=64)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("shell", "Shell"),
                            ("colab", "Colab"),
                            ("kaggle", "Kaggle"),
                            ("modal", "Modal"),
                            ("outside", "Outside"),
                        ],
                        max_length=16,
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("paused", models.BooleanField(default=False)),
                ("shared", models.BooleanField(default=False)),
                ("price", models.FloatField(null=True)),
                ("leaves_at", models.DateTimeField(null=True)),
                ("launched_for", models.BigIntegerField(null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("revoked_at", models.DateTimeField(null=True)),
                ("seen_at", models.DateTimeField(null=True)),
                ("connection", models.CharField(blank=True, max_length=32)),
                ("instance", models.CharField(blank=True, max_length=32)),
                ("agent", models.CharField(blank=True, max_length=64)),
                ("beat", models.BigIntegerField(default=0)),
                ("leaving", models.BooleanField(default=False)),
                ("inventory", models.JSONField(default=dict)),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="machines",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Launch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("wish", models.CharField(max_length=40)),
                ("name", models.CharField(max_length=40, unique=True)),
                ("handle", models.CharField(blank=True, max_length=100)),
                ("sealed_program", models.TextField()),
                ("price", models.FloatField(null=True)),
                ("seconds_allowed", models.IntegerField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("starting", "Starting"),
                            ("joined", "Joined"),
                            ("stopping", "Stopping"),
                            ("ended", "Ended"),
                            ("refused", "Refused"),
                        ],
                        default="starting",
                        max_length=16,
                    ),
                ),
                ("cause", models.CharField(blank=True, max_length=32)),
                ("reason", models.TextField(blank=True)),
                ("news", models.TextField(blank=True)),
                ("asks", models.SmallIntegerField(default=0)),
                ("heeded", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("look_at", models.DateTimeField()),
                ("began_at", models.DateTimeField(null=True)),
                ("silent_since", models.DateTimeField(null=True)),
                ("dismiss_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "code",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.RESTRICT, to="machines.joincode"
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="launches",
                        to="machines.job",
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "machine",
                    models.OneToOneField(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, to="machines.machine"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "launches",
                "ordering": ["-pk"],
            },
        ),
        migrations.AddField(
            model_name="joincode",
            name="machine",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="codes",
                to="machines.machine",
            ),
        ),
        migrations.CreateModel(
            name="Device",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(max_length=16)),
                ("name", models.CharField(max_length=200)),
                ("total_mib", models.IntegerField()),
                ("free_mib", models.IntegerField()),
                ("offered", models.BooleanField(default=True)),
                ("keep_free_mib", models.PositiveIntegerField(default=0)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="machines.attempt",
                    ),
                ),
                (
                    "machine",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="devices",
                        to="machines.machine",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.AddField(
            model_name="attempt",
            name="machine",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.RESTRICT, related_name="attempts", to="machines.machine"
            ),
        ),
        migrations.CreateModel(
            name="MachineLine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField(auto_now_add=True)),
                ("text", models.TextField()),
                (
                    "machine",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="lines",
                        to="machines.machine",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="StoredFile",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(blank=True, max_length=64)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("receiving", "Receiving"),
                            ("assembling", "Assembling"),
                            ("stored", "Stored"),
                            ("damaged", "Damaged"),
                        ],
                        db_index=True,
                        default="receiving",
                        max_length=16,
                    ),
                ),
                ("received", models.BigIntegerField(default=0)),
                ("pieces", models.JSONField(default=list)),
                ("path", models.CharField(blank=True, max_length=255)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="uploads",
                        to="machines.attempt",
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="files",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "file",
            },
        ),
        migrations.CreateModel(
            name="JobFile",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "role",
                    models.CharField(
                        choices=[("input", "Input"), ("output", "Output"), ("checkpoint", "Checkpoint")],
                        max_length=16,
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("step", models.IntegerField(default=0)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="files", to="machines.job"
                    ),
                ),
                (
                    "file",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="+",
                        to="machines.storedfile",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Credential",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("service", models.CharField(max_length=16)),
                ("sealed", models.TextField()),
                ("stored_at", models.DateTimeField(auto_now=True)),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("owner", "service"), name="one_credential_a_service")
                ],
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.BigIntegerField()),
                ("attempt_number", models.IntegerField(null=True)),
                ("kind", models.CharField(max_length=16)),
                ("at", models.DateTimeField()),
                ("text", models.TextField(blank=True)),
                ("step", models.IntegerField(null=True)),
                ("value", models.FloatField(null=True)),
                ("data", models.JSONField(default=dict)),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="machines.job",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        fields=["job", "kind", "attempt_number", "step", "value"],
                        name="machines_ev_job_id_893b60_idx",
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("job", "number"), name="one_event_of_a_number")
                ],
            },
        ),
        migrations.AddConstraint(
            model_name="machine",
            constraint=models.UniqueConstraint(
                condition=models.Q(("revoked_at", None)),
                fields=("owner", "name"),
                name="one_machine_of_a_name",
            ),
        ),
        migrations.AddConstraint(
            model_name="launch",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None)), fields=("job",), name="one_open_launch"
            ),
        ),
        migrations.AddConstraint(
            model_name="device",
            constraint=models.UniqueConstraint(fields=("machine", "key"), name="one_device_of_a_key"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(fields=("job", "number"), name="one_attempt_of_a_number"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("state", "ended"), _negated=True),
                fields=("job",),
                name="one_open_attempt",
            ),
        ),
        migrations.AddConstraint(
            model_name="jobfile",
            constraint=models.UniqueConstraint(fields=("job", "role", "name"), name="one_file_of_a_name"),
        ),
    ]
