"""The text of a proposed policy."""

import json
import posixpath
from collections.abc import Iterator, Mapping

from patchkiln.config.policy import Check
from patchkiln.config.schema import Table
from patchkiln.init.discovery import Found
from patchkiln.init.project import escaped

_KEYS = ("system_packages", "setup_files", "setup", "prepare", "build", "lock", "lock_paths", "fix", "fix_when")


def render(found: list[Found], todo: list[str]) -> str:
    lines = ["# How Patchkiln checks a batch before it lands. It is read from the branch, so commit it."]
    lines += [f"# TODO: {item}" for item in todo]
    lines.append('gate = "no_new_failures"')
    if len(found) == 1 and found[0].is_whole_repository:
        lines += _single(found[0])
    else:
        lines.append('# A change outside every project runs all checks, unless: unchecked_paths = ["/docs/"]')
        for one in found:
            lines += _table(one, None)
            lines += [line for member in one.members for line in _table(member, one)]
    return "\n".join(lines) + "\n"


def _single(one: Found) -> Iterator[str]:
    proposal = one.proposal
    yield from _environment(one)
    if proposal.env:
        yield from ("", "[env]", *_assignments(proposal.env))
    for kind, tables in (("services", proposal.services), ("checks", proposal.checks)):
        for name, table in tables.items():
            yield from ("", f"[{kind}.{name}]", *_assignments(table.given()))


def _table(one: Found, workspace: Found | None) -> Iterator[str]:
    proposal = one.proposal
    yield from ("", f"[projects.{one.name}]")
    yield from _assignments(
        {"folder": one.path, "member_of": workspace and workspace.name, "affected_by": one.affected_by}
    )
    if not workspace:
        yield from _environment(one)
        yield from _assignments({"env": proposal.env})
    yield from _assignments({f"services.{name}": service for name, service in proposal.services.items()})
    for name, check in proposal.checks.items():
        keys = check.given() | ({"cwd": one.project.from_root(check.cwd)} if check.cwd != "." else {})
        if check.paths:
            keys["paths"] = _paths(one, check)
        yield from _assignments({f"checks.{name}": keys})


def _environment(one: Found) -> Iterator[str]:
    proposal = one.proposal
    keys = {key: getattr(proposal, key) for key in _KEYS}
    # `fix` is given only the project's own files, so a pattern for any folder may stay one.
    is_anchored = any("/" in pattern.rstrip("/") for pattern in proposal.fix_when)
    for key in ("setup_files", "lock_paths", *["fix_when"] * is_anchored):
        keys[key] = _all_from_root(one.path, keys[key])
    has_several = len(one.check_names) > 1
    yield from _assignments({"image": proposal.image, "parallel": proposal.parallel and has_several, **keys})


def _paths(one: Found, check: Check) -> list[str]:
    if "patchkiln-on-changed" in check.run:  # it must not be given another project's files
        return _all_from_root(one.path, [*check.paths, *(f"!/{escaped(folder)}/" for folder in one.project.nested)])
    return _all_from_root(one.path, check.paths) if check.paths[0].startswith("/") else check.paths


def _all_from_root(folder: str, patterns: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (_from_root(folder, pattern) for pattern in patterns))))


def _from_root(folder: str, pattern: str) -> str | None:
    """A pattern that was written for a project's folder. None if it leads out of the repository."""
    sign, rest = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if "/" not in rest.rstrip("/"):
        return pattern if folder == "." else f"{sign}/{escaped(folder)}/**/{rest}"
    path = posixpath.normpath(f"{escaped(folder)}/{rest}")
    return None if path.startswith("..") else f"{sign}/{path}{'/' * rest.endswith('/')}"


def _assignments(keys: Mapping[str, object]) -> Iterator[str]:
    for key, value in keys.items():
        if value or value == "":
            text = _value(value)
            if isinstance(value, list) and (len(text) > 100 or "\n" in text):
                text = "[\n" + "".join(f"    {_value(item)},\n" for item in value) + "]"
            yield f"{key} = {text}"


def _value(value: object) -> str:
    match value:
        case str():
            return _quote(value)
        case list():
            return f"[{', '.join(map(_value, value))}]"
        case dict():
            return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
        case Table():
            return _value(value.given())
    return json.dumps(value)


def _quote(text: str) -> str:
    """A TOML string, in the form that shows a shell command with the fewest escapes."""
    escaped = json.dumps(text, ensure_ascii=False)
    if "\\" not in escaped or "'''" in text or not text.replace("\n", "").isprintable():
        return escaped
    if "\n" in text:
        return f"'''\n{text}'''"
    return f"'''{text}'''" if "'" in text else f"'{text}'"
