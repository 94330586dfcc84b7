"""`patchkiln-cargo`: the steps of a Rust project's policy. It runs in a sandbox, in the project's folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_COPY = Path("/kiln/repo")
_TARGET_FOLDERS = {"bin": "src/bin", "test": "tests", "bench": "benches", "example": "examples"}
_PROGRAMS = ("cargo", "rustc", "rustdoc", "rustfmt", "cargo-fmt", "cargo-clippy", "clippy-driver")
# Debug information is most of a build's size, and a panic names its line without it.
_DEFAULTS = {"CARGO_NET_OFFLINE": "true", "CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_PROFILE_TEST_DEBUG": "0"}
_FAILED_DOCTEST = re.compile(r"^---- (.+?) - (.*)\(line (\d+)\).* stdout ----\n((?:(?!---- ).*\n)*)", re.M)
_CAUSE = re.compile(r"^(error.*)|panicked at .*\n(.+)", re.M)


def main(command: str = "--help", *arguments: str) -> None:
    match command:
        case "toolchain":
            _install_toolchain()
        case "fetch":
            with _with_stand_ins() as folder:
                subprocess.run(["cargo", "fetch"], cwd=folder, check=True)
        case "lock":
            with _with_stand_ins() as folder:
                subprocess.run(["cargo", "update", "--workspace"], cwd=folder, check=True)
                shutil.copyfile(folder / "Cargo.lock", "Cargo.lock")
        case "rustfmt":  # on standard input, it does not go on to the modules that a file declares
            os.execvp("rustfmt", ["rustfmt", "--edition", _edition(), *arguments])
        case "nextest":
            _cargo("nextest", "run", *_reporting(), "--no-fail-fast", *arguments)
        case "doctests":
            _doctests(*arguments)
        case _:
            _cargo(command, *arguments)


def _cargo(*arguments: str) -> None:
    os.execvpe("cargo", ["cargo", *arguments], _DEFAULTS | dict(os.environ))


def _doctests(*arguments: str) -> None:
    """Also print each failure as `file:line: message`, so that an old one can be told from a new one."""
    command = ["cargo", "test", "--doc", *arguments]
    done = subprocess.run(
        command, env=_DEFAULTS | dict(os.environ), stdout=subprocess.PIPE, text=True, errors="replace"
    )
    print(done.stdout)
    for name, item, line, output in _FAILED_DOCTEST.findall(done.stdout):
        file = next(_upwards(name), name)  # rustdoc names it from the workspace's root
        cause = f": {found[1] or found[2]}" if (found := _CAUSE.search(output)) else ""
        print(f"{file}:{line}: the example of {item.strip() or 'this module'} fails{cause}")
    sys.exit(done.returncode)


def _reporting() -> list[str]:
    """nextest takes the report's path from a file alone, and in the default profile a repository's own would win.

    So the path goes in a new profile, which inherits all else from the default one.
    """
    with tempfile.NamedTemporaryFile("w", suffix=".toml", delete=False) as file:
        file.write(f"[profile.patchkiln.junit]\npath = {json.dumps(os.environ['PATCHKILN_REPORT'])}\n")
    return ["--tool-config-file", f"patchkiln:{file.name}", "--profile", "patchkiln"]


def _install_toolchain() -> None:
    file = next(_upwards("rust-toolchain", "rust-toolchain.toml"), None)
    text = file.read_text("utf-8-sig") if file else ""
    channel = _toml(file).get("toolchain", {}).get("channel", "") if file and "toolchain" in text else text.strip()
    if not (version := re.match(r"\d+\.\d+(\.\d+)?", channel)):
        return
    if f"{_output('rustc', '--version').split()[1]}.".startswith(f"{version[0]}."):
        return
    subprocess.run(["patchkiln-toolchain", "rust", version[0], *_PROGRAMS], check=True)


@contextmanager
def _with_stand_ins() -> Iterator[Path]:
    """This folder in a copy of the setup files, with empty targets. Cargo reads no manifest that lacks them."""
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(_COPY, Path(temporary, "repo"), symlinks=True)
        for manifest in list(copy.rglob("Cargo.toml")):
            for target in _targets(_toml(manifest)):
                (manifest.parent / target).parent.mkdir(parents=True, exist_ok=True)
                (manifest.parent / target).touch()
        yield copy / Path.cwd().relative_to(_COPY)


def _targets(manifest: dict[str, Any]) -> Iterator[str]:
    yield "src/lib.rs"
    for kind, folder in _TARGET_FOLDERS.items():
        yield from (
            f"{folder}/{target['name']}.rs"
            for target in manifest.get(kind, ())
            if {"name", "path"} & set(target) == {"name"}
        )
    default = manifest.get("package", {}).get("default-run")
    if default and all(target.get("name") != default for target in manifest.get("bin", ())):
        yield f"src/bin/{default}.rs"


def _edition() -> str:
    manifests = list(map(_toml, _upwards("Cargo.toml")))
    edition = manifests[0].get("package", {}).get("edition", "2015") if manifests else "2015"
    inherited = (manifest.get("workspace", {}).get("package", {}).get("edition") for manifest in manifests)
    return edition if isinstance(edition, str) else next(filter(None, inherited), "2015")


def _upwards(*names: str) -> Iterator[Path]:
    folder = Path.cwd()
    return filter(Path.is_file, (above / name for above in (folder, *folder.parents) for name in names))


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError):  # a template or a fixture; if it matters, cargo will say what is wrong
        return {}


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
