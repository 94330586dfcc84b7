"""The patch rules as data. The cases in cases.jsonl are model-labelled.

A case that expects a refusal has a `cause`: words that the one failed call's text must hold.
"""

import base64
import json
from pathlib import Path

import pytest

from patchkiln.tree import LINK, File
from tests.patch.support import MemoryTree, run

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()]


def files_of(described):
    files = {}
    for path, value in described.items():
        value = {"text": value} if isinstance(value, str) else value
        if "symlink" in value:
            files[path] = File(LINK, value["symlink"].encode())
        else:
            data = base64.b64decode(value["base64"]) if "base64" in value else value["text"].encode()
            files[path] = File(int(value.get("mode", "100644"), 8), data)
    return files


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    before = files_of(case["before"])
    batch = case.get("operations") or {"type": "envelope", "patch": case["patch"]}

    resolution = run(before, batch)

    assert resolution.ok == (case["expect"] == "applied"), resolution.reports
    assert MemoryTree(before).after(resolution.changes) == files_of(case.get("after", case["before"]))
    assert all(report.text for report in resolution.reports)
    if not resolution.ok:
        (refusal,) = [report.text for report in resolution.reports if report.state == "failed"]
        assert case["cause"] in refusal
