"""Check several answers to one task as dry runs, and land the smallest that passes, with no second run of its checks.

python best_of_n.py REPO BRANCH "Rename fib to fibonacci" FILE...
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

from patchkiln import Client, JobResult

MODEL = os.environ.get("OPENAI_MODEL", "gpt-5.1")
TRIES = 3

repo, branch, task, *paths = sys.argv[1:]
openai, kiln = OpenAI(), Client()
files = kiln.draft(repo)
prompt = "\n\n".join([task, *(f"{path}:\n{files.read(path)}" for path in paths)])


def attempt(_number: int) -> JobResult:
    response = openai.responses.create(
        model=MODEL, tools=[{"type": "apply_patch"}], tool_choice="required", input=prompt
    )
    return kiln.submit(repo, response, base=files.head, branch=branch, dry_run=True).result()


with ThreadPoolExecutor(TRIES) as pool:
    results = list(pool.map(attempt, range(TRIES)))
print("Dry runs:", ", ".join(result.reason or result.status for result in results))

passed = [result for result in results if result.status == "verified"]
if not passed:
    sys.exit("No answer passed.")
best = min(passed, key=lambda result: result.diffstat.insertions + result.diffstat.deletions)

landed = kiln.draft(repo, base=best.candidate).land(branch=branch, message=task)
print(landed.summary)
print("Checks that were not run again:", ", ".join(check.name for check in landed.checks if check.reused))
sys.exit(0 if landed.ok else 1)
