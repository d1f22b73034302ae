"""Edits make a new version of a dataset. The old one stays as it is, for the rounds that trained on it."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy

from django.db import transaction

from machines import wake
from machines.chores import chore
from machines.files import quota, store
from nodeagent.protocol import calls
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, Message, answer_text, content_of, dump_line, is_trained
from training.datasets import browsing, lifecycle
from training.datasets.importing import settled
from training.models import Dataset, Edit, Project
from training.readers.conversations import check_trainable
from training.readers.examples import fingerprint, key_of
from training.readers.records import BadRow
from training.readers.tally import Tally
from webapp.accounts.models import User

State = Dataset.State
MOST_FIXES = 200_000  # they are held in memory


def retyped(turn: Message, text: str) -> Message:
    """Calls are typed as the page shows them."""
    if text.replace("\r\n", "\n") == answer_text(turn).replace("\r\n", "\n"):
        return turn
    changed, text = turn.copy(), text.replace("\r\n", "\n")
    earlier = changed.pop("tool_calls", [])
    changed["content"], found = (
        calls.split(text) if "<tool_call>" in text and turn["role"] == "assistant" else (text, [])
    )
    if found:  # with their ids, which later turns refer to
        changed["tool_calls"] = [
            old | new.as_stored() for new, old in zip(found, earlier + [{}] * len(found), strict=False)
        ]
    return changed


def rewritten(row: Example, texts: list[str], good: bool | None = None) -> Example:
    """`texts` has each of its turns and then any rejected answer, or its raw text."""
    after = deepcopy(row)
    if "input_ids" in row or len(texts) != len(parts_of(row)):
        raise Refusal(f"This row takes {len(parts_of(row))} texts.")
    if "text" in row:
        after["text"] = texts[0].replace("\r\n", "\n")
    else:
        after["messages"] = list(map(retyped, row["messages"], texts))
        after |= {"rejected": retyped(row["rejected"], texts[-1])} if "rejected" in row else {}
        after |= {"good": good} if "good" in row and good is not None else {}
    return corrected(row, after)


def parts_of(row: Example) -> list[tuple[str, str]]:
    turns: list[tuple[str, str]] = [(each["role"], answer_text(each)) for each in row.get("messages", [])]
    turns += [("rejected", answer_text(row["rejected"]))] if "rejected" in row else []
    return [("text", row["text"])] if "text" in row else turns


def corrected(row: Example, after: Example) -> Example:
    """It keeps its group, and so its side of every split."""
    if content_of(after) == content_of(row):
        return row
    try:
        if "messages" in after:
            check_trainable(after["messages"])
            if worse := after.get("rejected"):
                check_trainable([*after["messages"][:-1], worse])
                if answer_text(worse) == answer_text(after["messages"][-1]):
                    raise BadRow("the chosen and the rejected answer are the same")
        elif not after.get("text", "?").strip():
            raise BadRow("the text is empty")
    except BadRow as bad:
        raise Refusal(f"The row from line {row['line']:,} cannot be saved so: {bad}.") from None
    if answers_of(after) != answers_of(row):
        after.pop("by", None)
    if "input_ids" not in after:
        after["key"] = key_of(after["messages"]) if "messages" in after else fingerprint(after["text"])
    return after | {"corrected": True}


def answers_of(row: Example) -> list[Message]:
    return list(filter(is_trained, row.get("messages", [])))


def require_editable(dataset: Dataset) -> None:
    if dataset.state != State.READY:
        raise Refusal(f"{dataset} is not ready, so it cannot be edited.", 409)
    lifecycle.require_rows(dataset)
    if dataset.requests_of and dataset.requests_of.datasets.exclude(state=State.FAILED).first() != dataset:
        raise Refusal("A later dataset has been made of these requests. Edit that one.", 409)


def draft(user: User, dataset: Dataset, number: int, change: Callable[[Example], Example | None]) -> None:
    """Only its maker sees it, until they save."""
    require_editable(dataset)
    row = browsing.row_at(dataset, number)
    if (after := change(row)) == row:
        dataset.edits.filter(by=user, row=number).delete()
    else:
        dataset.edits.update_or_create(
            defaults={"after": json.dumps(after) if after else ""}, by=user, row=number
        )


@transaction.atomic
def save(
    user: User, dataset: Dataset, fixes: Dataset | None = None, corrects: Project | None = None
) -> Dataset:
    """Of the user's edits, or else of `fixes`."""
    edits = (dataset := lifecycle.locked(dataset)).edits.filter(by=user)
    if fixes:
        require_fitting(user, dataset, fixes)
    elif not edits.exists():
        raise Refusal(f"You have no changes to {dataset} that wait to be saved.", 409)
    dataset, afters = (
        (dataset, {}) if fixes else on_the_newest(user, dataset, dict(edits.values_list("row", "after")))
    )
    require_editable(dataset)
    plan = (dump_line({"row": row, "after": after and json.loads(after)}) for row, after in afters.items())
    projects = list(dataset.projects.all().editable_by(user))
    # It is its uploader's, unless they have left the projects that it is edited for.
    is_theirs = not projects or any(each.access(dataset.owner).edits for each in projects)
    kept = {name: getattr(dataset, name) for name in ("name", "mapping", "requests_of_id", "form")}
    kept["owner_id"] = dataset.owner_id if is_theirs else projects[0].owner_id
    quota.require(kept["owner_id"], dataset.file.size if dataset.file else 0)
    new = Dataset.objects.create(
        **kept,
        version=dataset.version + 1 + dataset.versions.exclude(state=State.FAILED).count(),
        parent=dataset,
        changes=store.save(kept["owner_id"], "changes.jsonl", plan),
        fixes=fixes,
        edited_by=user,
        corrects=corrects,
    )
    new.projects.set(projects)
    if not fixes:
        edits.delete()
    make.soon(new)
    wake.owner(dataset.owner_id)
    return new


def require_fitting(user: User, dataset: Dataset, fixes: Dataset) -> None:
    if fixes.state != State.READY or fixes.findings.kept > MOST_FIXES:
        raise Refusal(f"Fixes need a dataset that is ready, of at most {MOST_FIXES:,} rows.", 409, "fixes")
    if fixes.findings.kind != dataset.findings.kind:
        raise Refusal(f"{fixes} has rows of another kind than {dataset}.", field="fixes")
    lifecycle.require_for(user, dataset.projects.filter(data=fixes).first() or Project(), [fixes])


def on_the_newest(user: User, dataset: Dataset, afters: dict[int, str]) -> tuple[Dataset, dict[int, str]]:
    """Someone else may have saved a version meanwhile, whose changes must not be lost."""
    if not (later := dataset.versions.editable_by(user).exclude(state=State.FAILED).first()):
        return dataset, afters
    require_editable(later := lifecycle.locked(later))
    waiting = defaultdict(list)
    for number, line in enumerate(dataset.lines()):
        if number in afters:
            waiting[line].append(afters[number])
    moved = {number: waiting[line].pop() for number, line in enumerate(later.lines()) if waiting.get(line)}
    if taken := next((json.loads(line)["line"] for line, left in waiting.items() if left), None):
        raise Refusal(
            f"{later} has changed the row from line {taken:,} too. Undo your change to it, and save.", 409
        )
    return on_the_newest(user, later, moved)


class Fixes:
    """A fix takes the place of the row with its id. Without one, it gives its answer to the rows with its
    prompt, or whose id is its prompt. One that matches none is added."""

    def __init__(self, fixes: Dataset, dataset: Dataset) -> None:
        self.rows = list(fixes.rows())
        self.unused = dict(enumerate(self.rows))
        self.found: dict[tuple[str, ...], list[int]] = {}
        prompts, ids = set(), defaultdict[str, set[str]](set)
        for row in dataset.rows():
            prompts.add(row["key"])
            if "id" in row:
                ids[str(row["id"])].add(row["key"])
        for number, fix in enumerate(self.rows):
            asked = fix["messages"][0]["content"].strip() if "messages" in fix else ""
            name: tuple[str, ...] = ("prompt", fix["key"], system_of(fix))
            if asked in ids and fix["key"] not in prompts:
                name = ("answer", asked)
            elif (own := str(fix.get("id", ""))) in ids:
                name = ("id", own)
            if name[0] != "prompt" and len(ids[name[1]]) > 1:
                raise Refusal(
                    f"Several rows have the id on line {fix['line']:,} of {fixes}. Fix it by its prompt."
                )
            same = self.found.setdefault(name, [])
            if same and content_of(first := self.rows[same[0]]) != content_of(fix):
                raise Refusal(
                    f"Lines {first['line']:,} and {fix['line']:,} of {fixes} fix one row in two ways."
                )
            same.append(number)

    def apply(self, row: Example) -> Example:
        own = str(row.get("id", ""))
        names = [
            ("id", own),
            ("answer", own),
            ("prompt", row["key"], system_of(row)),
            ("prompt", row["key"], ""),
        ]
        if not (name := next((each for each in names if each in self.found), None)):
            return row
        for number in self.found[name]:
            self.unused.pop(number, None)
        fix, after = self.rows[self.found[name][0]], deepcopy(row)
        after.update({part: value for part, value in content_of(fix).items() if part != "messages"})  # type: ignore[typeddict-item]
        if "messages" in row and name[0] == "id":
            after["messages"] = (
                row["messages"][: bool(system_of(row) and not system_of(fix))] + fix["messages"]
            )
        elif "messages" in row:
            last = max(at for at, turn in enumerate(row["messages"]) if is_trained(turn))
            after["messages"][last] = answers_of(fix)[-1]
        if "good" in row and "good" not in fix:
            after["good"] = True
        return corrected(row, after)

    def added(self) -> Iterator[Example]:
        if len(self.unused) == len(self.rows):
            raise Refusal("None of the fixes has the id or the prompt of a row.")
        return (fix | {"corrected": True} for fix in self.unused.values())


def system_of(row: Example) -> str:
    first = row.get("messages", [])[:1]
    return first[0]["content"] if first and first[0]["role"] == "system" else ""


def outcomes(dataset: Dataset, parent: Dataset) -> Iterator[tuple[Example | None, Example | None]]:
    """Each row before and after."""
    if plan := {each["row"]: each["after"] or None for each in dataset.changed_rows()}:
        yield from ((row, plan.get(number, row)) for number, row in enumerate(parent.rows()))
    elif dataset.fixes:
        fixes = Fixes(dataset.fixes, parent)
        yield from ((row, fixes.apply(row)) for row in parent.rows())
        yield from ((None, row) for row in fixes.added())
    else:
        raise Refusal("The fixes have been deleted.")


@transaction.atomic
def give_up(dataset: Dataset, reason: str) -> None:
    """Its maker gets their edits back."""
    Dataset.objects.filter(pk=dataset.pk).update(state=State.FAILED, reason=reason, corrects=None)
    for each in dataset.changed_rows() if dataset.parent and dataset.edited_by else ():
        after = {"after": each["after"] and json.dumps(each["after"])}
        Edit.objects.get_or_create(after, dataset=dataset.parent, by=dataset.edited_by, row=each["row"])
    wake.owner(dataset.owner_id)


@chore(lambda: Dataset.objects.filter(state=State.IMPORTING, version__gt=1), give_up=give_up)
def make(dataset: Dataset) -> None:
    waiting, tally, changes = Dataset.objects.filter(pk=dataset.pk), Tally(), []

    def lines(rows: Iterable[tuple[Example | None, Example | None]]) -> Iterator[bytes]:
        for before, after in rows:
            if before != after:
                changes.append({"before": before, "after": after})
            if after:
                tally.keep(after)
                yield dump_line(after)

    try:
        if not (parent := dataset.parent) or not parent.file:
            raise Refusal("The version that it was to be made from has gone.")
        quota.require(dataset.owner_id, parent.file.size)
        file = store.save(dataset.owner_id, "dataset.jsonl", lines(outcomes(dataset, parent)))
        old = parent.findings
        tally.fill(report := type(old)(container=old.container, shape=old.shape, kind=old.kind))
        if not (report.kept and changes):
            store.release([file])
            raise Refusal("No row would be left." if changes else "The fixes change nothing.")
    except Refusal as refusal:
        give_up(dataset, str(refusal))
    else:
        counts = Counter(
            "deleted" if not c["after"] else "changed" if c["before"] else "added" for c in changes
        )
        found = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        report.notes.append(f"Rows since version {parent.version}: {found}.")
        if counts["added"]:
            report.notes.append("A fix is added where no row has its id or its prompt.")
        made = store.save(dataset.owner_id, "changes.jsonl", map(dump_line, changes))
        waiting.update(file=file, changes=made, report=report.model_dump(), progress=1, **settled(report))
        store.release([file, made, dataset.changes])
    wake.owner(dataset.owner_id)
