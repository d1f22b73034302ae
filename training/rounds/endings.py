"""What follows when one of a round's jobs ends. Each handler may run again, and then changes nothing."""

from django.db import transaction
from safetensors import SafetensorError

from machines.files import store
from machines.jobs import events, transitions
from machines.models import Job
from nodeagent.protocol import adapter, checkpoint
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import ADAPTER
from training.asking import on_machine
from training.exams import evidence, holdout, judging, sharing, sittings, teachers
from training.exports import making, proving
from training.models import Asking, Project, Round, RoundJob, Sitting
from training.models.searches import is_run
from training.rounds import links, searching, teaching

Role = RoundJob.Role
KEPT = ["adapter", "partial", "adapter_step", "revision", "parameters", "family"]


def training_ended(job: Job) -> None:
    if is_run(job):
        give_back_if_untrained(job.links.get().round)
        searching.run_ended(job)
        return
    round = job.round
    if round.searching:
        with transaction.atomic():
            searching.halt(searching.hold(round))
    if loaded := job.latest.loaded:
        round.parameters, round.family = (
            loaded.parameters or round.parameters,
            loaded.family[:64] or round.family,
        )
    if job.state == Job.State.DONE:
        keep_adapter(round)
        with transaction.atomic():
            round = Round.objects.locked(round)
            training = round.parts[0]
            has_exams = round.exam or (round.present_guards and not round.options.no_exam)
            if has_exams and training.left_as != Job.State.CANCELLED:
                examine(round)
                if training.left_as:  # it finished before it heard the Stop
                    links.leave(Round.objects.locked(round), Job.State.STOPPED)
        note_verdict(round)
        if not (round.options.no_gguf or training.left_as):
            making.offer(round, None)
    elif not give_back_if_untrained(round) and job.state in Job.RESUMABLE:
        keep_partial_adapter(round)


def give_back_if_untrained(round: Round) -> bool:
    """Whichever of its jobs ends last does it."""
    jobs = Job.objects.filter(pk__in=round.links.training().values("job"))
    if not (round.options.no_exam and round.trained) or any(
        job.latest.step or job.checkpoint_step or job.state in Job.UNFINISHED for job in jobs
    ):
        return False
    holdout.give_back(round)
    return True


def keep_adapter(round: Round) -> None:
    earlier = round.adapter
    round.adapter, round.partial = round.job.output(ADAPTER), False
    round.adapter_step, round.revision = round.job.summary.step, round.job.summary.revision or round.revision
    round.save(update_fields=KEPT)
    store.release([earlier])


def keep_partial_adapter(round: Round) -> None:
    """From the newest whole checkpoint, so that no machine is needed, not even the one that was lost."""
    for saved in round.job.checkpoints():
        if not store.is_whole(saved.file):
            continue
        try:
            with store.on_disk(saved.file) as path:
                header, tensors = checkpoint.load(path)
        except (SafetensorError, ValueError, KeyError, Refusal):
            continue
        earlier = round.adapter
        try:
            round.adapter = store.save(round.job.owner_id, ADAPTER, adapter.stream(header, tensors))
        except store.DiskFull:  # the round must end all the same, so that it can be resumed or removed
            with transitions.locked(round.job_id) as job:
                events.note(job, "state", "The hub's disk has no room for the partial adapter.")
            return
        round.partial, round.revision = True, header.identity.revision
        round.adapter_step = adapter.kept_step(header)
        round.save(update_fields=KEPT)
        store.release([earlier])
        return


def examine(round: Round) -> None:
    """Has the adapter sit the round's exam, beside what it must beat. The caller has locked the round."""
    roles = {}
    if round.exam:  # with too few preferences for one, it still sits the others
        round.baseline = sittings.ensure(round.exam, sittings.rival(round))
        round.sitting = sittings.ensure(round.exam, sittings.of_round(round))
        roles = {round.baseline: Role.BASELINE, round.sitting: Role.SITTING}
    if round.exam and round.teacher and not round.exam.scoring.weigh:
        round.teacher_sitting = sittings.ensure(round.exam, sittings.of_brief(round.teacher))
        roles[round.teacher_sitting] = Role.TEACHER
    round.guardings.all().delete()
    for exam in round.present_guards:
        theirs, mine = (
            sittings.ensure(exam, each) for each in (sittings.rival(round), sittings.of_round(round))
        )
        round.guardings.create(sitting=mine, baseline=theirs)
        roles |= dict.fromkeys([theirs, mine], Role.GUARD)
    round.save(update_fields=["baseline", "sitting", "teacher_sitting"])
    judgings = {each.judging: Role.JUDGING for each in roles if each.judging}
    links.replace_sittings(round, {**{each.job: role for each, role in roles.items()}, **judgings})


def asking_ended(job: Job) -> None:
    if job.state == Job.State.DONE and job.ready:
        on_machine.end_pass(job)
        with transaction.atomic():
            Project.objects.lock(*job.links.values_list("round__project", flat=True))
            sharing.drop_if_unwanted(job)
    elif job.asking.purpose == Asking.Purpose.LABELLING:
        teaching.labelling_ended(job)
    else:
        if job.state == Job.State.DONE and job.asking.purpose == Asking.Purpose.SITTING:
            teachers.keep_answers(job.sitting)
        sitting_ended(job)


def sitting_ended(job: Job) -> None:
    """Or its judging."""
    sitting = Sitting.of(job)
    if job.state == Job.State.DONE and sitting.exam.judge and job.pk == sitting.job_id:
        judging.begin(sitting)
        return
    if job.state == Job.State.DONE:
        sittings.score(sitting)
        for round in Round.objects.filter(pk__in=sitting.job.links.sittings().values("round")):
            note_verdict(round)
        for export in sitting.proven_exports.all() | sitting.rival_exports.all():
            proving.judge(export)
        return
    with transaction.atomic():
        Project.objects.lock(sitting.exam.project_id)
        sharing.pass_on(job.pk)


def note_verdict(stale: Round) -> None:
    """Reads it afresh: of two sittings that are scored at once, one must see both."""
    round = Round.objects.filter(pk=stale.pk).first() or stale
    if verdict := evidence.verdict_then(round):
        word = verdict.verdict
        Round.objects.filter(pk=round.pk).update(
            verdict="cannot tell" if round.partial and word == "better" else word
        )
    if round.sitting and round.teacher_sitting and round.sitting.figures and round.teacher_sitting.figures:
        Round.objects.filter(pk=round.pk).update(standing=evidence.beside_teacher(round))
