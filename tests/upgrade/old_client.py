"""Run by an earlier release's code, to store one thing of each kind. It prints what that release says of them."""

import json
import sys

import patchkiln

OLD, NEW = "A line that ends in é.", "The same line, edited."


def create(path):
    return {"type": "create_file", "path": path, "diff": f"+{OLD}\n"}


def with_a_worker(kiln):
    landed = kiln.submit("shop", [create("landed")], branch="agent/landed", key="landed", metadata={"run": 1})
    rejected = kiln.submit("shop", [create("bad")], branch="agent/rejected")
    draft = kiln.draft("shop")
    draft.apply([create("drafted")])
    draft.apply([{"type": "update_file", "path": "drafted", "diff": f"@@\n-{OLD}\n+{NEW}\n"}])
    awaiting = kiln.submit("shop", [create(".github/workflows/ci.yml")], branch="agent/approved")
    next(event for event in awaiting.events() if event.data.get("status") == "awaiting_approval")
    results = {"landed": landed.result(120), "rejected": rejected.result(120), "awaiting": awaiting.status()}
    return {"draft": draft.id} | {name: result.model_dump(mode="json") for name, result in results.items()}


def with_no_worker(kiln):
    job = kiln.submit("shop", [create("queued")], branch="agent/queued", message="Add it", author="Bot <b@example.com>")
    return {"queued": job.status().model_dump(mode="json")}


if __name__ == "__main__":
    source, step, url = sys.argv[1:]
    assert patchkiln.__file__.startswith(source), patchkiln.__file__
    print(json.dumps(globals()[step](patchkiln.Client(url))))
