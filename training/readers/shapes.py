"""Recognises what a record's columns mean, or says why it cannot."""

from dataclasses import dataclass, fields, replace

from . import names, ratings
from .mapping import Mapping, UnclearShape
from .names import Place, Record, dotted, listed, locate, offered, plain, value_at
from .report import Kind
from .turns import MENTIONED, turns_in

CHOOSE = "Choose the prompt column and the answer column (--prompt-column, --answer-column)."


class OtherTraining(UnclearShape):
    """Data for a kind of training that Roundhouse does not do."""

    def __init__(self, what: str, why: str, record: Record) -> None:
        super().__init__(f"This data holds {what}, {why} {_found(record)}", offered(record))
        self.what = what


@dataclass(frozen=True)
class Shape:
    """Where each part of a row is in a record. Either `whole` is set, or `prompt` and any `answer`."""

    name: str
    kind: Kind
    whole: Place = ()
    prompt: Place = ()
    input: Place = ()
    answer: Place = ()
    reply: Place = ()  # the answer to a `whole` that lacks one
    rejected: Place = ()  # a worse answer
    reasoning: Place = ()
    system: Place = ()
    history: Place = ()
    tools: Place = ()
    mask: Place = ()
    group: Place = ()
    id: Place = ()
    verdict: Place = ()
    score: Place = ()
    media: tuple[str, ...] = ()
    warning: str = ""
    rated: bool = False  # rows keep their `verdict`, where otherwise the bad ones are left out
    may_wait: bool = False  # a row with no answer is kept

    def used(self) -> set[str | int]:
        places = (getattr(self, field.name) for field in fields(self) if field.type == Place)
        return {place[0] for place in places if place}

    def resolve(self, mapping: Mapping) -> Mapping:
        places = {"prompt": self.prompt, "answer": self.answer, "input": self.input, "group": self.group}
        if self.rejected or self.rated:  # choosing an answer column would make plain examples of them
            del places["answer"]
        return mapping.model_copy(update={f"{k}_column": dotted(at) for k, at in places.items() if at})


class Columns:
    """A record's columns, by their plain names."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.keys = {plain(key): key for key in reversed(record)}

    def every(self, *wanted: str) -> list[str]:
        return [self.keys[name] for name in wanted if name in self.keys]

    def first(self, *wanted: str) -> Place:
        return tuple(self.every(*wanted)[:1])

    def chosen(self, name: str) -> Place:
        place = locate(self.record, name) if name else ()
        if name and not place:
            raise self.unclear(f"There is no column {listed([name])}.", "Choose one of those.")
        return place

    def unclear(self, problem: str, remedy: str = CHOOSE) -> UnclearShape:
        return UnclearShape(f"{problem} {_found(self.record)} {remedy}", offered(self.record))


def _found(record: Record) -> str:
    return f"The columns found are {listed(offered(record))}." if record else "No columns were found."


def recognise(record: Record, mapping: Mapping) -> Shape:
    columns = Columns(record)
    prompt, answer = columns.chosen(mapping.prompt_column), columns.chosen(mapping.answer_column)
    if preferences := _preferences(columns, prompt, answer, mapping):
        shape = preferences
    elif prompt and prompt == answer:
        shape = _whole(columns, prompt)
    elif prompt or answer:
        shape = _pair(columns, *_complete(columns, prompt, answer, mapping.prompts), mapping)
    else:
        shape = _by_names(columns, mapping)
    shape = replace(shape, group=columns.chosen(mapping.group_column), may_wait=mapping.prompts)
    if shape.rejected:
        shape = replace(_with_extras(columns, shape), reasoning=(), reply=(), may_wait=False)
    elif shape.kind == "chat":
        shape = _with_ratings(columns, _with_extras(columns, shape))
    shape = replace(shape, id=columns.first(*names.ID))
    return replace(shape, media=tuple(key for key in columns.every(*names.MEDIA) if key not in shape.used()))


def _spare(columns: Columns, shape: Shape, wanted: tuple[str, ...]) -> Place:
    return tuple(key for key in columns.every(*wanted) if key not in shape.used())[:1]


def _with_extras(columns: Columns, shape: Shape) -> Shape:
    asked = shape.whole or shape.prompt or shape.answer
    # Only beside the Responses API's "input" is "instructions" surely the system prompt.
    systems = (*names.SYSTEM, "instructions") if plain(str(asked[-1])) == "input" else names.SYSTEM

    def beside(wanted: tuple[str, ...]) -> Place:
        siblings = (locate(columns.record, dotted((*asked[:-1], name))) for name in wanted if asked[:-1])
        return next(
            (at for at in siblings if at not in ((), asked, shape.answer)), _spare(columns, shape, wanted)
        )

    reasoning = _spare(columns, shape, names.REASONING)
    shape = replace(shape, system=beside(systems), tools=beside(names.TOOLS), reasoning=reasoning)
    return replace(shape, reply=_spare(columns, shape, names.ANSWER)) if shape.whole else shape


def _by_names(columns: Columns, mapping: Mapping) -> Shape:
    if whole := columns.first(*names.CONVERSATION):
        return _conversation(columns, whole)
    prompts, answers = columns.every(*names.PROMPT), columns.every(*names.ANSWER)
    if columns.first("instruction"):
        prompts = [key for key in prompts if plain(key) != "input"]
    if prompts and answers:
        # "a" is also an option of a multiple-choice question, and "user" also says who asked.
        prompts = [key for key in prompts if plain(key) != "user"] or prompts
        twins = columns.every(*(f"{plain(key)}_(2)" for key in (*prompts, *answers)))
        if len(prompts) > 1 or len(answers) > 1 or twins or columns.first("b"):
            raise columns.unclear("More than one column could be the prompt or the answer.")
        return _pair(columns, (prompts[0],), (answers[0],), mapping)
    if whole := columns.first("input_ids"):
        return _tokens(columns, whole)
    if media := columns.every(*names.MEDIA):
        why = "but Roundhouse trains on text only. Keep just the text columns, if they stand alone."
        raise OtherTraining(f"images, audio or video ({listed(media)})", why, columns.record)
    remedy = "Choose the prompt column (--prompt-column)." if mapping.prompts else CHOOSE
    if mapping.prompts and len(prompts) == 1:
        beside = {plain(prompts[0]), "input", *names.PASSAGE, *names.SYSTEM, *names.TOOLS, "history"}
        if columns.keys.keys() - names.METADATA <= beside | set(map(plain, mapping.columns.values())):
            return _pair(columns, (prompts[0],), (), mapping)
    if whole := columns.first(*names.RAW):
        if columns.keys.keys() - names.METADATA <= {plain(str(whole[0])), plain(mapping.group_column)}:
            return Shape("Raw text", "text", whole)
        remedy += f" To train on {listed([dotted(whole)])} as raw text, choose it as both."
    elif prompts and not mapping.prompts and columns.keys.keys() - names.METADATA == {plain(prompts[0])}:
        remedy = "These are prompts with no answers. On the hub, a teacher can give them (--teacher)."
    elif not columns.keys.keys() & names.KNOWN:
        remedy += (
            " If those are a title, choose the header's line (--header-row); "
            "if they are a table's first row of data, add a row of column names above it."
        )
    raise columns.unclear("It is not clear which column is the prompt and which is the answer.", remedy)


def _complete(columns: Columns, prompt: Place, answer: Place, may_wait: bool) -> tuple[Place, Place]:
    """With one of the two chosen, the other is the only column left, or the only one with a fitting name.
    Where a teacher is to answer, only a fitting name makes a column the answer."""
    if prompt and answer:
        return prompt, answer
    if prompt and may_wait:
        return prompt, tuple(key for key in columns.every(*names.ANSWER) if (key,) != prompt)[:1]
    rest = [key for key in columns.record if (key,) not in (prompt, answer)]
    if len(rest) > 1:
        rest = [key for key in rest if plain(key) in (names.ANSWER if prompt else names.PROMPT)]
    if len(rest) != 1:
        raise columns.unclear(f"The {'answer' if prompt else 'prompt'} column has not been chosen.")
    return prompt or (rest[0],), answer or (rest[0],)


def _pair(columns: Columns, prompt: Place, answer: Place, mapping: Mapping) -> Shape:
    extra = columns.chosen(mapping.input_column)
    history = columns.first("history")
    if plain(dotted(prompt)) == "instruction":
        beside = (locate(columns.record, dotted((*answer[:-1], name))) for name in ("input", *names.PASSAGE))
        extra = extra or next((place for place in beside if place and place != answer), ())
        return Shape("Alpaca", "chat", prompt=prompt, input=extra, answer=answer, history=history)
    if history in (prompt, answer, extra) or not str(value_at(columns.record, history)).startswith("["):
        history = ()  # such as a patient's
    name = "Prompt and answer" if answer else "Prompts"
    shape = Shape(name, "chat", prompt=prompt, input=extra, answer=answer, history=history)
    if extra or not (passage := _spare(columns, shape, names.PASSAGE)):
        return shape
    if mapping.prompt_column and mapping.answer_column:
        advice = "To train with it, choose it to follow the prompt (--input-column)."
        return replace(shape, warning=f"{listed([dotted(passage)])} is not in the prompt. {advice}")
    return replace(shape, input=passage)


def _whole(columns: Columns, place: Place) -> Shape:
    value, name = value_at(columns.record, place), plain(dotted(place))
    in_cell = isinstance(value, str) and value.startswith("[{") and MENTIONED.search(value[:200])
    if name in names.CONVERSATION or turns_in(value) or (in_cell and in_cell[1] in ("role", "from")):
        return _conversation(columns, place)
    if name == "input_ids" or (isinstance(value, list) and all(isinstance(item, int) for item in value)):
        return _tokens(columns, place)
    return Shape("Raw text", "text", place)


def _conversation(columns: Columns, place: Place) -> Shape:
    turns = turns_in(value_at(columns.record, place))
    is_sharegpt = turns and isinstance(turns[0], dict) and "from" in turns[0]
    return Shape("ShareGPT" if is_sharegpt else "OpenAI chat", "chat", place)


def _tokens(columns: Columns, place: Place) -> Shape:
    warning = 'Every token is trained: the masks in "labels" are not used.' if columns.first("labels") else ""
    return Shape("Token ids", "tokens", place, mask=columns.first("attention_mask"), warning=warning)


def _preferences(columns: Columns, prompt: Place, answer: Place, mapping: Mapping) -> Shape | None:
    """Choosing an answer column makes plain examples of them."""
    telling = columns.every(*names.PREFERENCE)
    if not telling or (answer and plain(str(answer[0])) not in names.REJECTED):
        return None
    chosen, rejected = columns.first(*names.CHOSEN), columns.first(*names.REJECTED)
    whole = columns.first(*names.CONVERSATION)
    if answer or not (rejected and (chosen or whole)):
        raise OtherTraining(
            f"preference pairs ({listed(telling)})",
            'which are read from a "chosen" and a "rejected" column. To train on one column of answers, '
            "choose the prompt column and that one (--prompt-column, --answer-column).",
            columns.record,
        )
    if not chosen:  # as a dataset's download has them
        return Shape("Preference pairs", "chat", whole, rejected=rejected)
    prompt = prompt or columns.first(*names.PROMPT) or whole
    if not prompt and _whole(columns, chosen).kind != "chat":
        raise columns.unclear("These pairs have no prompt.", "Choose its column (--prompt-column).")
    return replace(_pair(columns, prompt, chosen, mapping), name="Preference pairs", rejected=rejected)


def _with_ratings(columns: Columns, shape: Shape) -> Shape:
    # A "label" may as well name a topic or, beside a column such as "label_text", number a class.
    is_reply = shape.whole or plain(dotted(shape.answer)) in names.ANSWER
    verdicts = []
    for key in columns.every(*ratings.VERDICTS, *ratings.OBJECTIONS, *ratings.LABELS, *ratings.SCORES):
        spelling = ratings.spelling_of(value := columns.record[key])
        if key in shape.used() or (spelling and ratings.verdict_of(value) is None):
            continue
        if plain(key) in ratings.SCORES:
            fits = not spelling[-1:].isdigit()
        elif plain(key) in ratings.LABELS:
            fits = spelling not in ratings.SENTIMENTS if is_reply else spelling in ("true", "false")
        else:
            fits = True
        verdicts += [key] * fits
    verdict = tuple(sorted(verdicts, key=lambda key: columns.record[key] in (None, ""))[:1])
    scores = [key for key in columns.every(*ratings.SCORES) if key not in shape.used()]
    return replace(shape, verdict=verdict, score=tuple(scores[:1]))


def as_rated(shape: Shape, record: Record, filled: set[str]) -> Shape:
    """`filled` has the columns in which most rows have a value."""
    if shape.verdict and shape.verdict[0] in filled:
        meaning = "bad" if plain(dotted(shape.verdict)) in ratings.OBJECTIONS else "good"
        warning = (
            f"{listed([dotted(shape.verdict)])} rates the answers, and true, 1 or yes means {meaning}. "
            "To train on the good ones as examples, choose the objective sft."
        )
        return replace(shape, name="Rated answers", rated=True, warning=warning)
    if shape.score and shape.score[0] in filled:
        which = f"{listed([dotted(shape.whole)])} as both" if shape.whole else "the prompt and answer columns"
        raise OtherTraining(
            f"rated answers ({listed([dotted(shape.score)])})",
            "on a scale that does not say which are good. Put true or false in that column, or train on them "
            f"all by choosing {which} (--prompt-column, --answer-column).",
            record,
        )
    return shape
