"""Each kind of job, with what checks its outputs, what follows when it ends, and where it may run."""

from machines.fleet import checks
from machines.jobs.kinds import JobKind
from machines.models import Job
from training import job_terms, outputs
from training.asking import jobs, on_machine
from training.chat import replicas
from training.exports import proving
from training.models import Asking
from training.outside import material
from training.rounds import endings


def nothing(job: Job) -> None:
    """A chat leaves no outputs, and a check's findings are its summary."""


ASKING = JobKind(on_machine.check_pass, endings.asking_ended, job_terms.of_askings, jobs.queued)
KINDS = {
    "train": JobKind(outputs.check_adapter, endings.training_ended, job_terms.of_training),
    Job.OUTSIDE: JobKind(outputs.check_adapter, material.script_ended, job_terms.of_training),
    "exam": JobKind(outputs.check_answers, endings.sitting_ended, job_terms.of_sittings),
    Asking.ON_MACHINE: ASKING,
    Job.CALLS: ASKING,
    "export": JobKind(outputs.check_export, proving.export_ended, job_terms.of_exports),
    "chat": JobKind(nothing, replicas.job_ended, job_terms.of_chats),
    checks.KIND: JobKind(checks.require_findings, nothing, checks.terms),
}
