"""`patchkiln-node`: installs a Node project's packages with its own package manager, in the version that it pins.

It runs in a sandbox, in the project's folder.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

_NPM = "--ignore-scripts --no-audit --no-fund"
_LTS = {"fermium": "14", "gallium": "16", "hydrogen": "18", "iron": "20", "jod": "22", "krypton": "24"}
# Prints the newest even major release of Node in a range, or nothing if this Node is in it.
_NEWEST_IN_RANGE = """
const semver = require(require("path").join(process.execPath, "../../lib/node_modules/npm/node_modules/semver"))
const range = process.argv[1], majors = Array.from({ length: semver.major(process.version) }, (_, n) => n + 1)
if (semver.validRange(range) && !semver.satisfies(process.version, range))
  console.log(semver.valid(range) ?? majors.filter(n => n % 2 == 0 && semver.intersects(`${n}`, range)).pop() ?? "")
"""


class Manager(NamedTuple):
    """Install scripts may need the source, so they wait for `rebuild`."""

    program: str
    package: str  # on the npm registry
    install: str
    lock: str
    rebuild: str


NPM = Manager("npm", "", f"npm ci {_NPM}", f"npm install --package-lock-only {_NPM}", "npm rebuild")
PNPM = Manager(
    "pnpm",
    "pnpm",
    "pnpm install --frozen-lockfile --ignore-scripts",
    "pnpm install --lockfile-only --no-frozen-lockfile --ignore-scripts",
    "pnpm --recursive --include-workspace-root rebuild --pending",
)
YARN_1 = Manager(
    "yarn", "yarn", "yarn install --frozen-lockfile --ignore-scripts", "yarn install --ignore-scripts", "npm rebuild"
)
YARN = Manager(
    "yarn",
    "@yarnpkg/cli-dist",
    "yarn install --immutable --mode=skip-build",
    "yarn install --no-immutable --mode=skip-build",
    "yarn rebuild",
)
BUN = Manager(
    "bun",
    "bun",
    "bun install --frozen-lockfile --ignore-scripts",
    "bun install --lockfile-only --ignore-scripts",
    "npm rebuild",
)
_LOCK_FILES = {
    "npm": ("package-lock.json", "npm-shrinkwrap.json"),
    "pnpm": ("pnpm-lock.yaml",),
    "yarn": ("yarn.lock",),
    "bun": ("bun.lock", "bun.lockb"),
}


def main(command: str, program: str = "npm") -> None:
    if command == "toolchain":
        _install_node()
        return
    manager, version = _manager(program)
    if command != "rebuild" and manager.package:
        _install_manager(manager, version)
    script = {"install": manager.install, "lock": manager.lock, "rebuild": manager.rebuild}[command]
    if command == "install" and not any(Path(name).exists() for name in _LOCK_FILES[program]):
        script = f"npm install --no-package-lock {_NPM}" if manager is NPM else manager.lock
        script = script.replace(" --lockfile-only", "")
    if manager is YARN and version.startswith("2."):
        script = script.replace("--mode=skip-build", "--skip-builds")
    variables = {}
    if (node := _environment() / "toolchains/nodejs").is_dir():  # node-gyp finds its headers there with no network
        variables["npm_package_config_node_gyp_nodedir"] = str(node)
    with _keeping_manifests() if manager is YARN else nullcontext():
        subprocess.run(script.split(), check=True, env=os.environ | variables)


@contextmanager
def _keeping_manifests() -> Iterator[None]:
    """Yarn writes each package.json back in its own style, and these steps may change no tracked file."""
    listing = subprocess.check_output(["yarn", "workspaces", "list", "--json"], text=True)
    paths = (Path(json.loads(line)["location"], "package.json") for line in listing.splitlines())
    before = {path: path.read_bytes() for path in paths}
    yield
    for path, content in before.items():
        if path.read_bytes() != content:
            path.write_bytes(content)


def _manager(program: str) -> tuple[Manager, str]:
    """With the version that package.json pins, or else the major release that wrote the lock file."""
    pinned = re.match(rf"{program}@(\d[^+]*)", str(_manifest().get("packageManager")))
    if program == "pnpm":
        found = re.match(r"lockfileVersion: \D?(\d+)", _text("pnpm-lock.yaml"))
        return PNPM, pinned[1] if pinned else {"5": "7", "6": "8"}.get(found[1] if found else "", "10")
    if program == "yarn":
        found = re.search(r"^__metadata:\s+version: (\d+)", _text("yarn.lock"), re.M)
        version = pinned[1] if pinned else {"4": "2.4", "5": "3", "6": "3"}.get(found[1], "4") if found else "1"
        return YARN_1 if version.split(".")[0] == "1" else YARN, version
    return {"npm": NPM, "bun": BUN}[program], pinned[1] if pinned else "1"


def _install_manager(manager: Manager, version: str) -> None:
    """Put it on PATH behind a script, so that its store is in the environment for every later step and check."""
    environment = _environment()
    folder, script = environment / "managers" / f"{manager.program}-{version}", environment / "bin" / manager.program
    own = re.search(r"^yarnPath: *[\"']?([^\"'\n]+)", _text(".yarnrc.yml"), re.M) if manager is YARN else None
    if own:
        command = ["node", str(Path(own[1].strip()).absolute())]
    else:
        command = [str(folder / "bin" / manager.program)]
        if not folder.exists():
            # Not in the project's folder, where npm may refuse to work, but with its registry.
            options = ["--global", "--prefix", str(folder), "--userconfig", str(Path(".npmrc").absolute())]
            subprocess.run(["npm", "install", *options, f"{manager.package}@{version}"], cwd="/tmp", check=True)
    store = environment / "store"
    stores = ("YARN_GLOBAL_FOLDER", "npm_config_store_dir", "pnpm_config_store_dir")
    variables = [f"{name}={store}" for name in stores if name.lower().startswith("yarn") == (manager.program == "yarn")]
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec env {shlex.join([*variables, *command])} "$@"\n')
    script.chmod(0o755)


def _install_node() -> None:
    pins: list[object] = [_text(name).split("#")[0].strip() for name in _upwards(".nvmrc", ".node-version")]
    pins += [
        pin for name in _upwards(".tool-versions") for pin in re.findall(r"^node(?:js)? +(\S+)", _text(name), re.M)
    ]
    pins += [table.get("node") for key in ("volta", "engines") if isinstance(table := _manifest().get(key), dict)]
    pin = str(next(filter(None, pins), "*")).lower()
    wanted = _LTS.get(pin.removeprefix("lts/"), pin).removeprefix("v")
    version = subprocess.check_output(["node", "-e", _NEWEST_IN_RANGE, "--", wanted], text=True).strip()
    if version:
        version = wanted if re.fullmatch(r"[\d.]+", wanted) else version
        subprocess.run(["patchkiln-toolchain", "nodejs", version, "node", "npm", "npx"], check=True)


def _upwards(*names: str) -> list[Path]:
    return [
        folder / name for folder in (Path.cwd(), *Path.cwd().parents) for name in names if (folder / name).is_file()
    ]


def _environment() -> Path:
    return Path(os.environ["PATCHKILN_ENV"])


def _manifest() -> dict[str, Any]:
    try:
        return dict(json.loads(_text("package.json")))
    except (ValueError, TypeError):  # the package manager will say what is wrong
        return {}


def _text(name: str | Path) -> str:
    return Path(name).read_text("utf-8-sig", errors="replace") if Path(name).is_file() else ""


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
