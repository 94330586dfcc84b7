"""The Python image lends its tools without hiding a project's packages, or standing in for them."""

import docker
import pytest

pytestmark = pytest.mark.docker

# Stands for an editable install of `pygments` that works through an import hook, as setuptools' flat layout does.
EDITABLE = """
import sys
from importlib.machinery import PathFinder
class Hook:
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, ["/tmp/project"]) if name == "pygments" else None
sys.meta_path.append(Hook)
"""

SCRIPT = """
cd /tmp
printf 'import sys\\n\\n\\ndef test_where():\\n    print("prefix", sys.prefix)\\n' > test_a.py
echo "bare $(pytest -qs test_a.py | head -n 1)"
export PATCHKILN_ENV=/tmp/env PATH=/tmp/env/bin:$PATH
patchkiln-env-init
echo "ruff $(ruff check test_a.py)"
echo "installed $(pip list --format=json)"
echo "leak $(python -c 'import pygments' 2>&1 | tail -n 1)"

site=$(echo env/lib/python3*/site-packages)
mkdir project && cp -r /opt/patchkiln/tools/pygments project/
echo "$EDITABLE" > $site/hook.py && echo 'import hook' > $site/__editable__.pygments.pth
printf 'import pygments\\ndef test_where():\\n    print(pygments.__file__)\\n' > test_b.py
echo "editable $(pytest -qs test_b.py | head -n 1)"
echo "module $(python -m pytest -qs test_a.py | head -n 1)"
"""


def test_the_images_tools_work_and_stay_out_of_the_way():
    output = docker.from_env().containers.run(
        "patchkiln/python",
        ["sh", "-ec", SCRIPT],
        environment={"EDITABLE": EDITABLE},
        user="1000",
        network_mode="none",
        remove=True,
    )
    assert dict(line.split(" ", 1) for line in output.decode().splitlines()) == {
        "bare": "prefix /usr",
        "ruff": "All checks passed!",
        "installed": "[]",
        "leak": "ModuleNotFoundError: No module named 'pygments'",
        "editable": "/tmp/project/pygments/__init__.py",
        "module": "prefix /tmp/env",
    }


def test_it_has_the_locale_and_the_time_zones_that_tests_name():
    code = "import locale, zoneinfo; locale.setlocale(locale.LC_ALL, 'en_US.UTF-8'); "
    code += "print(f'{1000:n}', zoneinfo.ZoneInfo('US/Eastern'), zoneinfo.ZoneInfo('Europe/Kyiv'))"
    shown = docker.from_env().containers.run(
        "patchkiln/python", ["python", "-c", code], network_mode="none", remove=True
    )
    assert shown.split() == [b"1,000", b"US/Eastern", b"Europe/Kyiv"]
