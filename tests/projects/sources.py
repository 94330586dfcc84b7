"""Fetch other people's projects with the host's own package tools. Each function returns a folder of files."""

import subprocess
import sys
import tarfile


def sdist(downloads, name, version):
    def fetch(folder):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name]
        _run(folder, *pip, f"{name}=={version}")

    return _unpacked(downloads / f"{name}-{version}", "*.tar.gz", fetch)


def crate(downloads, name, version):
    def fetch(folder):
        _run(folder, "env", f"CARGO_HOME={folder}", "cargo", "info", f"{name}@{version}")

    return _unpacked(downloads / f"{name}-{version}", "*.crate", fetch)


def debian_source(downloads, name, suite=None):
    """The upstream release in a suite of Debian, by default the host's. The host's own apt lists stay as they are."""

    def fetch(folder):
        targets = _run(folder, "apt-get", "indextargets", "--format=$(REPO_URI) $(RELEASE)", "Label: Debian")
        mirror, hosts_suite = min(targets.splitlines()).split()
        (folder / "sources.list").write_text(f"deb-src {mirror} {suite or hosts_suite} main\n")
        (folder / "lists").mkdir(exist_ok=True)
        settings = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
        apt = ["apt-get", *(f"-oDir::{key}={folder / value}" for key, value in settings.items())]
        _run(folder, *apt, "update")
        _run(folder, *apt, "source", "--download-only", name)

    return _unpacked(downloads / (f"{name}-{suite}" if suite else name), "*.orig.tar.*z", fetch)


def _unpacked(folder, pattern, fetch):
    if not (folder / "files").exists():
        folder.mkdir(parents=True, exist_ok=True)
        fetch(folder)
        [archive] = folder.rglob(pattern)
        with tarfile.open(archive) as tar:
            tar.extractall(folder / "files", filter="data")
    [top] = (folder / "files").iterdir()
    return top


def _run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
