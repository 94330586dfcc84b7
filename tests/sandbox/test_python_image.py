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
