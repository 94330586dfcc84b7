"""A proposed policy, and its text."""

import json
from dataclasses import dataclass, field

from patchkiln.config.policy import Check, Service

REPORT = "$PATCHKILN_REPORT"
# For installers that write to the files that they read, which `setup` may not do.
IN_A_COPY = "cp -R . /tmp/project && cd /tmp/project"

_LISTS = ("system_packages", "setup_files", "setup", "prepare", "build", "lock", "lock_paths", "fix", "fix_when")


@dataclass
class Proposal:
    """Its commands start in the project's folder, and its patterns are anchored there. They may start with `/../`."""

    image: str
    system_packages: list[str] = field(default_factory=list)
    setup_files: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    prepare: list[str] = field(default_factory=list)
    build: list[str] = field(default_factory=list)
    lock: list[str] = field(default_factory=list)
    lock_paths: list[str] = field(default_factory=list)
    fix: list[str] = field(default_factory=list)
    fix_when: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    services: dict[str, Service] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    parallel: bool = True
    todo: list[str] = field(default_factory=list)  # what could not be worked out

    def render(self) -> str:
        lines = ["# How Patchkiln checks a batch before it lands. It is read from the branch, so commit it."]
        lines += [f"# TODO: {item}" for item in self.todo]
        lines += ['gate = "no_new_failures"', f"image = {_quote(self.image)}"]
        lines += ["parallel = true"] * self.parallel
        lines += [f"{key} = {_array(values)}" for key in _LISTS if (values := getattr(self, key))]
        if self.env:
            lines += ["", "[env]", *(f"{name} = {_quote(value)}" for name, value in self.env.items())]
        for kind, tables in (("services", self.services), ("checks", self.checks)):
            for name, table in tables.items():
                lines += ["", f"[{kind}.{name}]", *(f"{key} = {_value(value)}" for key, value in table.given().items())]
        return "\n".join(lines) + "\n"


def _value(value: object) -> str:
    match value:
        case str():
            return _quote(value)
        case list():
            return _array(value)
        case dict():
            return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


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
