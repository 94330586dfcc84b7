"""Poetry's and Pipenv's ways to write a dependency, as pip's."""

import re
from typing import Any

from .files import as_list, strings

_CLAUSE = re.compile(r"(\^|~=?|[<>]=?|[=!]=|=)?\s*v?(\d[\w.*+!-]*)")


def specifier(constraint: str) -> str:
    """pip has no "or", so alternatives become the range from the first to the last."""
    first, *others = map(_clauses, re.split(r"\|\|?", constraint))
    if others:
        lower = [re.sub(r"^[=~]=(.*?)(\.\*)?$", r">=\1", one) for one in first if one[0] in ">=~"]
        first = lower + [one for one in others[-1] if one[0] == "<"]
    return ",".join(first)


def _clauses(constraint: str) -> list[str]:
    clauses = []
    for operator, version in _CLAUSE.findall(constraint):
        if operator not in ("^", "~"):
            is_exact = operator in ("", "=", "==")
            clauses.append(
                f"=={version}" if is_exact else operator + (version if operator == "!=" else version.rstrip(".*"))
            )
            continue
        numbers = [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]
        first_not_zero = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
        place = first_not_zero if operator == "^" else min(1, len(numbers) - 1)
        limit = ".".join(map(str, [*numbers[:place], numbers[place] + 1]))
        clauses += [f">={version.rstrip('.*')}", f"<{limit}"]
    return clauses


def requirements(dependencies: dict[str, Any]) -> list[str]:
    return [
        _requirement(name, one if isinstance(one, dict) else {"version": one})
        for name, given in dependencies.items()
        if name != "python"
        for one in as_list(given)
    ]


def _requirement(name: str, given: dict[str, Any]) -> str:
    extras = f"[{','.join(strings(given['extras']))}]" if given.get("extras") else ""
    if path := given.get("path"):
        line = f"./{path}{extras}"
    elif git := given.get("git"):
        ref = next((f"@{given[key]}" for key in ("rev", "tag", "branch", "ref") if key in given), "")
        folder = f"#subdirectory={given['subdirectory']}" if "subdirectory" in given else ""
        line = f"{name}{extras} @ git+{git.removeprefix('git+')}{ref}{folder}"
    elif url := given.get("url") or given.get("file"):
        line = f"{name}{extras} @ {url}"
    else:
        line = f"{name}{extras}{specifier(str(given.get('version', '')))}"
    markers = [
        given.get("markers"),
        "platform" in given and f"sys_platform == '{given['platform']}'",
        "sys_platform" in given and f"sys_platform {given['sys_platform']}",
        "python" in given and _python_marker(given["python"]),
    ]
    marker = " and ".join(f"({one})" for one in markers if one)
    return f"{line} ; {marker}" if marker else line


def _python_marker(constraint: str) -> str:
    def compare(operator: str, version: str) -> str:
        return f"{'python_full_version' if version.count('.') > 1 else 'python_version'} {operator} '{version}'"

    alternatives = (_CLAUSE.findall(",".join(_clauses(one))) for one in re.split(r"\|\|?", constraint))
    return " or ".join(" and ".join(compare(*clause) for clause in clauses) for clauses in alternatives if clauses)
