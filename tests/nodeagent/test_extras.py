"""The real pip, in a real overlay, with a folder of wheels in place of the index."""

import os
import site
import subprocess
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from nodeagent import extras
from nodeagent.protocol.errors import Refusal

ENSURE = """
import sys
from nodeagent import extras
extras.FOR_METHOD["qlora"] = sys.argv[1], "1.0"
extras.ensure({"recipe": {"method": "qlora"}}, lambda text: text and print(text))
"""


@pytest.fixture
def ensure(tmp_path):
    venv.create(tmp_path / "overlay", symlinks=True)
    [packages] = tmp_path.glob("overlay/lib/python*/site-packages")
    bundled = Path(venv.__file__).parents[1] / "ensurepip" / "_bundled"
    (packages / "host.pth").write_text("\n".join([*site.getsitepackages(), *map(str, bundled.glob("pip-*"))]))
    with zipfile.ZipFile(tmp_path / "fourbits-1.2-py3-none-any.whl", "w") as wheel:
        files = {
            "METADATA": "Metadata-Version: 2.1\nName: fourbits\nVersion: 1.2\nRequires-Dist: torch<1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "RECORD": "",
        }
        for name, text in files.items():
            wheel.writestr(f"fourbits-1.2.dist-info/{name}", text)
    env = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    command = [tmp_path / "overlay/bin/python", "-c", ENSURE]
    return lambda name: subprocess.run([*command, name], env=env, capture_output=True, text=True)


def test_a_library_goes_into_the_overlay_once_and_torch_stays_the_hosts(ensure, tmp_path):
    first = ensure("fourbits")
    assert first.stdout.endswith("Installed fourbits 1.2.\n"), first.stderr
    installed = [path.name for path in tmp_path.glob("overlay/lib/python*/site-packages/*.dist-info")]
    assert installed == ["fourbits-1.2.dist-info"]
    assert ensure("fourbits").stdout == ""


def test_a_failed_install_is_refused_with_pips_reason(ensure):
    assert "Refusal: Installing absent failed: ERROR: No matching distribution" in ensure("absent").stderr


@pytest.mark.parametrize("spec", [{"recipe": {"method": "qlora"}}, {"kind": "exam", "method": "qlora"}])
def test_an_environment_that_is_no_overlay_is_left_alone(monkeypatch, spec):
    monkeypatch.setitem(extras.FOR_METHOD, "qlora", ("torch", f"{version('torch').split('.')[0]}.999"))
    with pytest.raises(Refusal, match="On the machine, run: pip install 'torch>="):
        extras.ensure(spec, pytest.fail)


@pytest.mark.parametrize("spec", [{"recipe": {"method": "lora"}}, {"kind": "export"}])
def test_other_jobs_install_nothing(monkeypatch, spec):
    monkeypatch.setattr(extras, "version", pytest.fail)
    assert extras.ensure(spec, pytest.fail) is None


def test_an_attempt_that_is_stopped_ends_pip(tmp_path):
    def log(_):
        if (tmp_path / "pid").exists():
            raise InterruptedError

    waiting = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(60)"
    with pytest.raises(InterruptedError):
        extras.run("slow", ["timeit", "-n1", waiting], log)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
