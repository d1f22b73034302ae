"""Which objective some datasets are for, and their rows as an objective takes them."""

from collections.abc import Iterable, Iterator

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, is_trained
from nodeagent.protocol.scorers import RIGHT_OR_WRONG
from nodeagent.protocol.specs import Objective
from training.models import Dataset

NEEDS = {
    "dpo": 'pairs, such as a "chosen" and a "rejected" column, or requests with corrections',
    "kto": 'answers rated good and bad, such as a "label" column of true and false, or requests with thumbs',
    "reward": "prompts with reference answers",
    "sft": "answers that are not rated as bad",
}


def chosen(datasets: list[Dataset], given: Objective | None) -> Objective:
    found = {"sft" if each.requests_of_id else each.findings.objective for each in datasets}
    if not given and "sft" in found and len(found) > 1:
        raise Refusal(
            "Some of this data has examples, and some has preferences. Choose the objective: sft takes the "
            "better answers as examples, and dpo or kto take only the preferences.",
            field="objective",
        )
    objective = given or ("kto" if "kto" in found else "dpo" if "dpo" in found else "sft")
    if not any(count(each, objective) for each in datasets):
        raise Refusal(
            f"The objective {objective} needs {NEEDS[objective]}. This data has none.", field="objective"
        )
    return objective


def require_reward(scorer: str) -> None:
    if scorer not in RIGHT_OR_WRONG:
        raise Refusal(
            f"A reward needs answers that can be marked right or wrong, which {scorer} does not do. "
            f"Score by one of {', '.join(RIGHT_OR_WRONG)} (--scorer), or train on them as examples.",
            field="objective",
        )


def count(dataset: Dataset, objective: Objective) -> int:
    """How many of its rows are of use."""
    report = dataset.findings
    return {
        "sft": report.kept - report.bad,
        "reward": (report.kept - report.bad) * (report.kind == "chat"),
        "dpo": report.pairs,
        "kto": report.pairs + report.good + report.bad,
    }[objective]


def taken(rows: Iterable[Example], objective: Objective) -> Iterator[Example]:
    if objective == "dpo":
        return (row for row in rows if "rejected" in row)
    if objective == "kto":
        return (row for row in rows if "rejected" in row or "good" in row)
    return (plain(row) for row in rows if row.get("good", True))


def plain(row: Example) -> Example:
    row.pop("rejected", None)
    row.pop("good", None)
    return row


def for_engine(row: Example, objective: Objective) -> Iterator[Example]:
    """A rating, like a prompt to be rewarded, is of one answer."""
    if objective == "kto" and (worse := row.pop("rejected", None)):
        yield row | {"good": True}
        yield row | {"good": False, "messages": [*row["messages"][:-1], worse]}
    elif objective == "reward":
        turns = row["messages"]
        yield from (
            row | {"messages": turns[: at + 1]} for at, turn in enumerate(turns) if at and is_trained(turn)
        )
    else:
        yield row
