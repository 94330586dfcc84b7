"""An agent in background mode that keeps no state, so any process can take over if this one dies.

python background_run.py start REPO BRANCH "Rename fib to fibonacci"
python background_run.py resume RESPONSE_ID      # the last id that was printed
"""

import os
import sys
import time

from openai import OpenAI
from openai.types.responses import Response

from patchkiln import Client

MODEL = os.environ.get("OPENAI_MODEL", "gpt-5.1")
POLL_EVERY = float(os.environ.get("POLL_EVERY", "2"))

openai, kiln = OpenAI(), Client()


def start(repo: str, branch: str, task: str) -> Response:
    draft = kiln.draft(repo)
    run = {"draft": draft.id, "branch": branch, "message": task[:200]}
    return openai.responses.create(model=MODEL, background=True, metadata=run, tools=draft.tools, input=task)


def finish(response: Response) -> int:
    run = response.metadata
    assert run, "this response was not made by `start`"
    draft = kiln.resume_draft(run["draft"])
    while True:
        print(response.id, flush=True)
        while response.status in ("queued", "in_progress"):
            time.sleep(POLL_EVERY)
            response = openai.responses.retrieve(response.id)
        # If a process that died had handled some of this response, none of that is applied again.
        if not (outputs := draft.handle(response)):
            break
        response = openai.responses.create(
            model=MODEL,
            background=True,
            metadata=run,
            tools=draft.tools,
            input=outputs,
            previous_response_id=response.id,
        )
    result = draft.land(branch=run["branch"], message=run["message"], key=response.id)
    print(result.summary)
    return 0 if result.ok else 1


match sys.argv[1:]:
    case ["start", repo, branch, task]:
        sys.exit(finish(start(repo, branch, task)))
    case ["resume", response_id]:
        sys.exit(finish(openai.responses.retrieve(response_id)))
    case _:
        sys.exit(__doc__)
