from nodeagent.protocol.events import Log, Step
from nodeagent.protocol.folder import JobFolder
from nodeagent.protocol.messages import Events
from nodeagent.spool import Spool


def write(folder, data):
    with folder.events.open("ab") as file:
        file.write(data)


def test_events_and_stray_output_share_one_numbering(tmp_path):
    folder = JobFolder(tmp_path)
    write(folder, b"\x1b[31mwarning \xff\x1b[0m\n10%\r50%\r")
    folder.append(Step(step=1, steps=2, loss=0.5))
    write(folder, b"unfinished")
    first, events = Spool(folder.events).batch()
    assert (first, [event.text or event.kind for event in events]) == (1, ["warning \ufffd", "50%", "step"])


def test_events_are_resent_until_acknowledged_even_by_another_agent(tmp_path):
    folder, spool = JobFolder(tmp_path), Spool(tmp_path / "events.jsonl")
    for number in range(1, 6):
        folder.append(Log(text=str(number)))
    assert spool.batch() == spool.batch()
    for each in (spool, Spool(folder.events)):
        each.acknowledge(3)
        first, events = each.batch()
        assert (first, [event.text for event in events]) == (4, ["4", "5"])


def test_a_flood_is_cut_into_messages_that_the_hub_accepts(tmp_path):
    folder, spool, texts = JobFolder(tmp_path), Spool(tmp_path / "events.jsonl"), []
    write(folder, b"x" * 3_000_000 + b"\n" + (b"\x01" * 8000 + b"\n") * 100 + b"last\n")
    while (batch := spool.batch())[1]:
        assert len(Events(attempt=1, first=batch[0], events=batch[1]).model_dump_json().encode()) < 512 * 1024
        texts += [event.text for event in batch[1]]
        spool.acknowledge(len(texts))
    assert (len(texts), texts[0][-10:], texts[-1]) == (102, "[line cut]", "last")
