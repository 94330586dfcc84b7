"""The settings of one of tox's environments."""

import re
from pathlib import Path
from typing import Any

from .files import as_list, parse_ini, read_text, read_toml, strings, table

_CONDITION = re.compile(r"([\w!.{},-]+(?:, [\w!.{},-]+)*):(?:\s+|$)(.*)")
_REFERENCE = re.compile(r"\{\[([^\]]+)\]([\w-]+)\}")
_MOST_NAMES, _DEEPEST = 2000, 4


class Tox:
    def __init__(self, folder: Path, pyproject: dict[str, Any]) -> None:
        self._toml = read_toml(folder / "tox.toml") or table(pyproject, "tool", "tox")
        self._ini = parse_ini(read_text(folder / "tox.ini") or self._toml.get("legacy_tox_ini", ""), "tox.ini")
        self.files = [name for name in ("tox.ini", "tox.toml") if (folder / name).is_file()]

    def environments(self) -> list[str]:
        given = table(self._ini, "tox") or self._toml
        lines = strings(given.get("env_list") or given.get("envlist"))
        return _expand(",".join(line.partition("#")[0] for line in lines))

    def setting(self, environment: str, key: str) -> list[str]:
        """Its lines, less those for other environments and those that only tox can fill in."""
        if "testenv" in self._ini or f"testenv:{environment}" in self._ini:
            section = f"testenv:{environment}" if key in table(self._ini, f"testenv:{environment}") else "testenv"
            lines = self._ini_lines(section, key, set(environment.split("-")))
        else:
            given = (table(self._toml, "env_run_base") | table(self._toml, "env", environment)).get(key)
            items = [f"{k}={v}" for k, v in given.items()] if isinstance(given, dict) else as_list(given)
            lines = strings([" ".join(strings(item)) for item in items])
        lines = [re.sub(r"\{(toxinidir|tox_root)\}", ".", line.replace("{/}", "/")) for line in lines]
        lines = [re.sub(r"\{env:\w+:([^{}]*)\}|\{posargs[^{}]*\}", r"\1", line) for line in lines]
        return [line for line in lines if line and (key == "commands" or "{" not in line)]

    def _ini_lines(self, section: str, key: str, factors: set[str], depth: int = 0) -> list[str]:
        lines = []
        for line in strings(table(self._ini, section).get(key, "").replace("\\\n", " ")):
            if conditional := _CONDITION.fullmatch(line):
                if not any(_holds(name, factors) for name in _expand(conditional[1])):
                    continue
                line = conditional[2]
            if (reference := _REFERENCE.fullmatch(line)) and depth < _DEEPEST:
                lines += self._ini_lines(reference[1], reference[2], factors, depth + 1)
            else:
                lines.append(re.sub(r"\s+#.*", "", line))
        return lines


def _holds(condition: str, factors: set[str]) -> bool:
    return all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in condition.split("-"))


def _expand(names: str) -> list[str]:
    """`py{39,310}-a, docs` is three names."""
    done: list[str] = []
    waiting = re.findall(r"(?:\{[^{}]*\}|[^,{}\s])+", names)[::-1]
    while waiting and len(done) < _MOST_NAMES:
        name = waiting.pop()
        if not (braces := re.search(r"\{([^{}]*)\}", name)):
            done.append(name)
            continue
        span = re.fullmatch(r"(\d{1,3})-(\d{1,3})", braces[1])
        choices = map(str, range(int(span[1]), int(span[2]) + 1)) if span else braces[1].split(",")
        waiting += [name.replace(braces[0], choice.strip(), 1) for choice in choices][::-1]
    return done
