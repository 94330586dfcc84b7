"""A coding agent whose only file back end is a draft.

python agent_loop.py REPO BRANCH "Rename fib to fibonacci"
"""

import os
import sys

from openai import OpenAI

from patchkiln import Client

MODEL = os.environ.get("OPENAI_MODEL", "gpt-5.1")
INSTRUCTIONS = "Read the code, edit it with apply_patch, and stop once check passes."
MAX_TURNS = 40

repo, branch, task = sys.argv[1:]
openai = OpenAI()
draft = Client().draft(repo)

response = openai.responses.create(model=MODEL, instructions=INSTRUCTIONS, tools=draft.tools, input=task)
for _ in range(MAX_TURNS):
    if not (outputs := draft.handle(response)):
        break
    response = openai.responses.create(
        model=MODEL, instructions=INSTRUCTIONS, tools=draft.tools, input=outputs, previous_response_id=response.id
    )
else:
    sys.exit(f"The model was not done after {MAX_TURNS} turns. Its work is in draft {draft.id}.")

result = draft.land(branch=branch, message=task)
print(result.summary)
sys.exit(0 if result.ok else 1)
