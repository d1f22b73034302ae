"""Makes the stored hub that every later version must open and resume.

    python -m tests.stored.make

It was made once and is not to be made again: when its test fails, a migration or a reader is missing.
"""

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.long_round import write_data
from tests.support.processes import Hub, wait_for
from tests.support.tiny import make_student

HERE = Path(__file__).parent
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
RECIPE = ["--max-steps", 100, "--batch-size", 4, "--rank", 2, "--lr", 0.01, "--exam-rows", 20]
# What a machine says of itself is not worth keeping, and names the computer.
FORGET = "from machines.models import MachineLine; MachineLine.objects.all().delete()"


def main():
    shutil.rmtree(HERE / "student", ignore_errors=True)
    make_student(HERE / "student", **SHAPE)
    with tempfile.TemporaryDirectory() as temporary, closing(Hub(Path(temporary), lease=60).sign_up()) as hub:
        shutil.copytree(HERE / "student", hub.folder / "student")
        node = hub.join("box", HOME=hub.folder)
        data = write_data(hub.folder / "colours.csv", rows=120)
        path = (
            f"rounds/{hub.json('train', 'colours', '--student', '~/student', '--data', data, *RECIPE)['id']}"
        )
        wait_for(lambda: (hub.api("GET", path)["step"] or 0) >= 10)
        hub.api("POST", f"{path}/stop")
        step = wait_for(lambda: (now := hub.api("GET", path))["partial"] and now["checkpoint_step"])
        hub.shell(FORGET)
        hub.run("backup", HERE / "hub.tar.gz")

        node.control("slow", False)
        hub.api("POST", f"{path}/resume", {})
        wait_for(lambda: hub.api("GET", path)["step"] == 100)
        losses = hub.sql(
            "select step, value from machines_event where kind = 'step' and step > ? order by 1", step
        )
        (HERE / "next-losses.json").write_text(json.dumps(dict(losses[:5])) + "\n")


if __name__ == "__main__":
    main()
