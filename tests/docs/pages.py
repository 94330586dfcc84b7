"""The code blocks of the README and the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import GIT_ENV

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def shell(script, cwd=None, **env):
    """What a script prints. Every command in it must succeed."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | GIT_ENV | {"PATH": path} | {name: str(value) for name, value in env.items()}
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
