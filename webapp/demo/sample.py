"""The demo's dataset. It is synthetic: messages to an imaginary railway's help desk, made of phrases."""

import csv
import io
import random
from collections.abc import Iterator

SYSTEM = "Name the desk that should answer this passenger."
PLACES = [
    "Northgate",
    "Millbrook",
    "Eastwick",
    "the airport",
    "Harbour Road",
    "Old Quarry",
    "Kingsford",
    "Larkhill",
]
TIMES = ["this morning", "last night", "on Friday", "yesterday", "at the weekend", "on Monday"]
LATER = ["tomorrow", "next week", "on Sunday", "this evening", "in March", "on Thursday"]
THINGS = ["umbrella", "laptop", "blue rucksack", "phone", "wallet", "coat", "keys", "violin", "glasses"]
OPENINGS = ["", "", "Hello. ", "Hi, ", "Good morning. ", "Quick question: ", "Sorry to bother you. "]
DESKS = {
    "lost-property": [
        "I left my {thing} on the train to {place} {time}.",
        "Has anyone handed in my {thing} at {place}?",
        "My {thing} went missing somewhere near {place}.",
        "I think I dropped my {thing} under the seat {time}.",
        "I forgot my {thing} in the waiting room {time}.",
    ],
    "refunds": [
        "I want my money back for the trip to {place} {time}.",
        "My card was charged twice for a ticket to {place}.",
        "The train from {place} was cancelled {time}, so please repay my fare.",
        "I never used my ticket to {place}. Can it be paid back?",
        "Am I owed compensation for the long delay {time}?",
    ],
    "timetable": [
        "When is the first train to {place} {later}?",
        "How long does the journey to {place} take?",
        "What time does the last service leave {place} {later}?",
        "How often do trains run from {place} {later}?",
        "Is there a direct connection to {place} {later}?",
    ],
    "access": [
        "I use a wheelchair and need a ramp at {place} {later}.",
        "Is there a lift to the platforms at {place}?",
        "My father is blind. Can someone guide him at {place} {later}?",
        "Does {place} have a step-free entrance?",
        "I am on crutches and will need help boarding {later}.",
    ],
}


def rows(rows_for_each_desk: int) -> Iterator[tuple[str, str]]:
    chance = random.Random(0)
    for desk, phrases in DESKS.items():
        messages: dict[str, None] = {}
        while len(messages) < rows_for_each_desk:
            words = {"thing": THINGS, "place": PLACES, "time": TIMES, "later": LATER}
            phrase = chance.choice(phrases).format(
                **{name: chance.choice(each) for name, each in words.items()}
            )
            messages[chance.choice(OPENINGS) + phrase] = None
        yield from ((message, desk) for message in messages)


def as_csv(rows_for_each_desk: int = 100) -> bytes:
    csv.writer(text := io.StringIO()).writerows([("message", "desk"), *rows(rows_for_each_desk)])
    return text.getvalue().encode()
