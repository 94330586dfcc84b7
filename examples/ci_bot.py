"""Open a pull request with what a tool changed in this checkout, if the checks pass. The bot needs no forge token.

python ci_bot.py REPO BRANCH "Format the code"
"""

import subprocess
import sys

from patchkiln import Client


def git(*args: str) -> bytes:
    return subprocess.check_output(["git", *args])


repo, branch, message = sys.argv[1:]
git("add", "--all")  # so that the diff has new files too
diff = git("diff-index", "--cached", "--patch", "--binary", "--find-renames", "HEAD")
if not diff:
    print("Nothing to change.")
    sys.exit()

# `replace` rebuilds the branch on this base, unless a person has committed to it. Its pull request is updated.
base = git("rev-parse", "HEAD").decode().strip()
job = Client().submit(
    repo, diff, base=base, branch=branch, replace=True, message=message, pull_request=True, priority="background"
)
result = job.result()
print(result.summary)
sys.exit(0 if result.ok and not result.delivery_error else 1)
