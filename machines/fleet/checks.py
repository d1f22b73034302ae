"""A machine's checks. Each is a job, whose spec names the machine and whose summary has the findings."""

import textwrap
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet
from django.http import Http404
from django.utils import timezone

from machines.chores import chore
from machines.fleet import hosts
from machines.jobs import transitions
from machines.jobs.placement import Waiting, place
from machines.models import Job, Machine
from machines.needs import Needs, Terms
from nodeagent.protocol.checking import Findings
from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import User
from webapp.accounts.secrets import mask

KIND = "check"
LABEL_WIDTH, REPORT_WIDTH = 13, 100


@dataclass(frozen=True)
class Check:
    job: Job

    @property
    def findings(self) -> Findings | None:
        return self.job.summary.check if self.job.state == Job.State.DONE else None

    @property
    def state(self) -> str:
        """The job's state, with `passed` or `failed` in place of `done`."""
        if self.findings:
            return "passed" if self.findings.agreed else "failed"
        return self.job.settled_state

    @property
    def going(self) -> bool:
        return self.state in Job.UNFINISHED

    @property
    def student(self) -> str:
        return self.job.spec["student"]["id"]

    @property
    def news(self) -> str:
        """What it is doing, why it waits, or why it has no findings."""
        if self.state != Job.State.RUNNING:
            return self.job.reason
        return phase.name if (phase := self.job.latest.phase) else "Starting"

    @property
    def report(self) -> str:
        if not (findings := self.findings):
            return ""
        verdicts = [
            (each.name, f"{each.verdict if each.sound else each.verdict.upper()}. {each.detail}")
            for each in findings.comparisons
        ]
        about = [*findings.facts.items(), ("Agent", self.job.spec["agent"][:12])]
        blocks = (verdicts, about, [("Note", note) for note in findings.notes])
        texts = ["\n".join(labelled(*row) for row in rows) for rows in blocks if rows]
        return mask("\n\n".join([f"Roundhouse machine check: {self.state}", *texts]))


def labelled(label: str, text: str) -> str:
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, REPORT_WIDTH - LABEL_WIDTH)]
    return f"{label} ".ljust(LABEL_WIDTH) + f"\n{' ' * LABEL_WIDTH}".join(lines)


def newest(machine: Machine) -> Check | None:
    job = Job.objects.filter(kind=KIND, owner=machine.owner_id, spec__machine=machine.pk).last()
    return Check(job) if job else None


def find(user: User, pk: int) -> Check:
    if job := Job.objects.visible_to(user).filter(kind=KIND, pk=pk).first():
        return Check(job)
    raise Http404(f"There is no check {pk}.")


def cancel(check: Check) -> None:
    if not transitions.cancel(check.job.pk, timezone.now()):
        raise Refusal("That check has ended already.", 409)


def machine_of(job: Job) -> Machine | None:
    return Machine.objects.active().filter(pk=job.spec["machine"]).first()


def terms(checks: list[Job]) -> dict[int, list[Terms]]:
    """Another machine may have taken the name of one that was revoked, and none has a name with spaces."""
    return {job.pk: [Terms(machine=str(machine_of(job) or "one that is gone"))] for job in checks}


def require_findings(job: Job) -> None:
    if not job.summary.check:
        raise Refusal("It has no findings.")


def obstacle(machine: Machine, needs: Needs) -> str:
    """What keeps a check off the machine, other than a job on it or an agent that has yet to update."""
    wanted = Waiting(0, machine.owner_id, needs, terms=Terms(machine=machine.name))
    plan = place([wanted], [hosts.as_host(machine, [])], "The check cannot run")
    cause, reason = plan.waiting.get(0, ("", ""))
    return reason if cause == "no_machine" else ""


def why_stranded(job: Job) -> str:
    if not (machine := machine_of(job)):
        return "The check cannot run: its machine was revoked."
    lately = timezone.now() - timedelta(seconds=settings.LEASE_SECONDS)
    reconnecting = not machine.online and machine.seen_at and machine.seen_at > lately
    return "" if reconnecting else obstacle(machine, job.needs)


def stranded() -> QuerySet[Job]:
    queued = Job.objects.filter(kind=KIND, state=Job.State.QUEUED)
    return queued.filter(pk__in=[job.pk for job in queued if why_stranded(job)])


@chore(stranded)
def give_up(job: Job) -> None:
    """Someone is waiting, and no other machine will do."""
    if reason := why_stranded(job):
        transitions.fail(job.pk, reason, timezone.now())
