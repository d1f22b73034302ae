"""One hub, behind a TLS proxy and on its own computer."""

import json
import subprocess
import sys

from django.test import Client

from tests.support.processes import environment

PROBE = """
import json, django
from django.core.management import call_command
from django.test import Client
django.setup()
call_command("check", deploy=True, fail_level="WARNING")
def get(path, **headers):
    response = Client(headers={"Host": "127.0.0.1:8000"} | headers).get(path)
    return response.status_code, response.get("Location"), response.get("Strict-Transport-Security")
proxied = {"Host": "hub.example.org", "X-Forwarded-Proto": "https"}
print(json.dumps([get("/account/", **proxied), get("/account/"), get("/api/v1/me")]))
"""


def test_check_deploy_is_clean_behind_tls_and_the_api_still_answers_on_loopback(tmp_path):
    env = environment(
        DJANGO_SETTINGS_MODULE="webapp.settings",
        ROUNDHOUSE_HOME=tmp_path,
        ROUNDHOUSE_PUBLIC_URL="https://hub.example.org",
        ROUNDHOUSE_HTTPS_ONLY="true",
    )
    done = subprocess.run([sys.executable, "-c", PROBE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    checked, answers = done.stdout.splitlines()
    assert checked == "System check identified no issues (0 silenced)."
    assert json.loads(answers) == [
        [302, "/sign-in/?next=/account/", "max-age=31536000; includeSubDomains; preload"],
        [301, "https://hub.example.org/account/", None],
        [401, None, None],
    ]


def test_by_default_a_cookie_is_as_secure_as_its_request(db):
    for scheme, secure in (("https", True), ("http", False)):
        response = Client().get("/sign-in/", headers={"X-Forwarded-Proto": scheme})
        assert bool(response.cookies["csrftoken"]["secure"]) == secure
