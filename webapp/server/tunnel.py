"""A public address from a Cloudflare quick tunnel."""

import re
import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Callable

from nodeagent.protocol.errors import Refusal
from webapp.server import tether

ADDRESS = re.compile(r"https://(?!api\.)[a-z0-9-]+\.trycloudflare\.com")


def find_program() -> str:
    if not (program := shutil.which("cloudflared")):
        raise Refusal(
            "--tunnel needs cloudflared, which is not on the PATH. Install it, or leave the flag out."
        )
    return program


def start(
    local_url: str, opened: Callable[[str], None], closed: Callable[[str], None]
) -> subprocess.Popen[str]:
    """Calls `opened` with the address, and `closed` with cloudflared's last words if it ends."""
    command = [find_program(), "tunnel", "--no-autoupdate", "--url", local_url]
    process = tether.start(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )

    def read() -> None:
        last: deque[str] = deque(maxlen=1)
        address = None
        for line in process.stdout or []:
            last.append(line.strip())
            if not address and (address := ADDRESS.search(line)):
                opened(address[0])
        closed("".join(last))

    threading.Thread(target=read, daemon=True).start()
    return process
