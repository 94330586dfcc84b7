"""A proposed policy, and its text."""

import json
from dataclasses import dataclass, field

from patchkiln.config.policy import Check

REPORT = "$PATCHKILN_REPORT"
# For installers that write to the files that they read, which `setup` may not do.
IN_A_COPY = "cp -R . /tmp/project && cd /tmp/project"

_REMARKS = {
    "gate": 'tests that fail already do not block a batch; "all_pass" needs them all green',
    "parallel": "the checks run side by side, so none may use what another one leaves",
    "setup_files": "All that `setup` sees. It runs again when one of them changes.",
    "setup": "With a network, without the source.",
    "prepare": "With the source, without a network.",
    "build": "For every batch, before the checks.",
    "lock": "Brings the lock file into step with a batch that changes a dependency.",
}
_ON_REMOVED_TESTS = (
    "A batch may rename or move a test. One that removes or skips a test is rejected, unless its job has",
    'require_approval. To ask a person every time, choose "approve" below; to list such tests and go on, "report".',
    'vanished_tests = "approve"',
)


@dataclass
class Proposal:
    image: str
    setup_files: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    prepare: list[str] = field(default_factory=list)
    build: list[str] = field(default_factory=list)
    lock: list[str] = field(default_factory=list)
    lock_paths: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    parallel: bool = True
    todo: list[str] = field(default_factory=list)  # what could not be worked out

    def render(self) -> str:
        lines = ["# How Patchkiln checks a batch before it lands. It is read from the branch, so commit it."]
        lines += [f"# TODO: {item}" for item in self.todo]
        lines += ["", f"image = {_quote(self.image)}", f'gate = "no_new_failures"  # {_REMARKS["gate"]}']
        if self.parallel:
            lines.append(f"parallel = true  # {_REMARKS['parallel']}")
        lines += ["", *(f"# {line}" for line in _ON_REMOVED_TESTS)]
        for key in ("setup_files", "setup", "prepare", "build", "lock", "lock_paths"):
            if values := getattr(self, key):
                lines += ["", f"# {_REMARKS[key]}"] if key in _REMARKS else []
                lines.append(f"{key} = {_array(values)}")
        if self.env:
            lines += ["", "[env]", *(f"{name} = {_quote(value)}" for name, value in self.env.items())]
        for name, check in self.checks.items():
            lines += ["", f"[checks.{name}]", *(f"{key} = {_quote(value)}" for key, value in check.given().items())]
        return "\n".join(lines) + "\n"


def _array(values: list[str]) -> str:
    items = list(map(_quote, values))
    one_line = f"[{', '.join(items)}]"
    if len(one_line) <= 100 and "\n" not in one_line:
        return one_line
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"


def _quote(text: str) -> str:
    """A TOML string, in the form that shows a shell command with the fewest escapes."""
    escaped = json.dumps(text, ensure_ascii=False)
    if "\\" not in escaped or "'''" in text or not text.replace("\n", "").isprintable():
        return escaped
    if "\n" in text:
        return f"'''\n{text}'''"
    return f"'''{text}'''" if "'" in text else f"'{text}'"
