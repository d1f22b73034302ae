"""Makes this computer a machine of the Roundhouse hub that launched it. Its join code works only once."""

import json
import os
import sys
import tempfile
import time
import urllib.request

LAUNCH = json.loads("{{ values|safe }}")
TRIES = 10

leaves_at = time.time() + LAUNCH["seconds"]
request = urllib.request.Request(LAUNCH["url"], headers={"User-Agent": "roundhouse-node"})
for tries_left in reversed(range(TRIES)):
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            script = response.read()
        break
    except OSError as error:
        if not tries_left:
            sys.exit(f"Cannot reach the hub ({error}).")
        time.sleep(5)

with tempfile.NamedTemporaryFile(suffix=".py", delete=False) as file:
    file.write(script)
flags = ["--wait", "--leaves-at", str(leaves_at), "--idle-minutes", str(LAUNCH["idle_minutes"])]
os.execv(sys.executable, [sys.executable, file.name, *flags])
