"""Build Patchkiln's images: `python3 images/build.py python proxy`.

An image is rebuilt only when its sources or its parent have changed. This needs the standard library and the docker
command alone, so that it can run before anything is installed.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
SUITE = "trixie"
DEBIAN = f"patchkiln/debian:{SUITE}"
DIGEST_LABEL = "patchkiln.sources"
PULL_SECONDS = 120

# What an image is built from besides its own folder.
EXTRA_SOURCES = {
    "go": ["images/use-backports"],
    "node": ["images/conda_install.py"],
    "rust": ["images/conda_install.py", "images/use-backports"],
    "worker": ["pyproject.toml", "constraints.txt", "README.md", "LICENSE", "worker", "sandbox"],
}
PIP_SETTINGS = ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT"]
CA_SETTINGS = ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]
PROXY_SETTINGS = ["http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"]


def inspect(image: str, template: str) -> str | None:
    found = subprocess.run(["docker", "image", "inspect", "-f", template, image], capture_output=True, text=True)
    return found.stdout.strip() if found.returncode == 0 else None


def pull_debian() -> bool:
    official = f"debian:{SUITE}-slim"
    try:
        subprocess.run(["docker", "pull", official], capture_output=True, timeout=PULL_SECONDS, check=True)
    except subprocess.SubprocessError:
        return False
    subprocess.run(["docker", "tag", official, DEBIAN], check=True)
    return True


def bootstrap_debian() -> None:
    if not shutil.which("mmdebstrap"):
        sys.exit("No container registry answers, so Debian must be bootstrapped. Install mmdebstrap and try again.")
    unwanted = ["/usr/share/doc/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/man/*"]
    options = [f"--dpkgopt=path-exclude={path}" for path in unwanted]
    options.append("--dpkgopt=path-include=/usr/share/doc/*/copyright")
    options.append("--dpkgopt=force-unsafe-io")
    with tempfile.TemporaryDirectory() as scratch:
        tar = f"{scratch}/debian.tar"
        subprocess.run(["mmdebstrap", "--variant=apt", *options, SUITE, tar], check=True)
        subprocess.run(["docker", "import", tar, DEBIAN], check=True)


def write_host_settings(folder: Path) -> None:
    """This machine's trusted certificates and package index. Only a Dockerfile's throwaway stage may copy them."""
    folder.mkdir()
    settings = {name: os.environ[name] for name in PIP_SETTINGS if name in os.environ}
    bundles = [os.environ.get(name) for name in CA_SETTINGS] + [ssl.get_default_verify_paths().cafile]
    if bundle := next(filter(None, bundles), None):
        shutil.copyfile(bundle, folder / "ca.pem")
        settings |= dict.fromkeys(CA_SETTINGS, "/host/ca.pem")
    (folder / "env").write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items()))


def sources(name: str) -> dict[Path, Path]:
    """The files of an image's build context, by their path in it."""
    folder = PROJECT / "images" / name
    roots = [(folder, folder), *((PROJECT / extra, PROJECT) for extra in EXTRA_SOURCES.get(name, []))]
    return {
        path.relative_to(top): path
        for root, top in roots
        for path in [root, *sorted(root.rglob("*"))]
        if path.is_file() and "__pycache__" not in path.parts
    }


def parents(name: str) -> list[str]:
    lines = (PROJECT / "images" / name / "Dockerfile").read_text().splitlines()
    return sorted({line.split()[1] for line in lines if line.startswith("FROM patchkiln/")})


def build(image: str) -> None:
    if image == DEBIAN:
        if inspect(DEBIAN, "{{.Id}}") is None and not pull_debian():
            bootstrap_debian()
        return

    name = image.removeprefix("patchkiln/")
    files = sources(name)
    digest = hashlib.sha256()
    for parent in parents(name):
        build(parent)
        digest.update(f"{inspect(parent, '{{.Id}}')}\n".encode())
    for inside, path in files.items():
        digest.update(f"{inside} {hashlib.sha256(path.read_bytes()).hexdigest()}\n".encode())
    if inspect(image, f'{{{{index .Config.Labels "{DIGEST_LABEL}"}}}}') == digest.hexdigest():
        return

    print(f"Building {image}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        context = Path(scratch)
        for inside, path in files.items():
            (context / inside).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, context / inside)
        write_host_settings(context / "host")
        # The host's network reaches whatever the host's own package tools reach. Docker keeps proxy
        # arguments out of an image's history.
        options = ["--network=host", "--force-rm", f"--label={DIGEST_LABEL}={digest.hexdigest()}"]
        options += [f"--build-arg={setting}" for setting in PROXY_SETTINGS if setting in os.environ]
        subprocess.run(["docker", "build", *options, "--tag", image, scratch], check=True)


def main() -> None:
    known = sorted(path.parent.name for path in PROJECT.glob("images/*/Dockerfile"))
    parser = argparse.ArgumentParser(description="Build Patchkiln's images, unless they are up to date.")
    parser.add_argument("names", nargs="+", choices=known)
    names = parser.parse_args().names
    os.umask(0o022)  # the context's folders must be readable by the sandbox's user
    try:
        for name in names:
            build(f"patchkiln/{name}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"`{shlex.join(error.cmd[:2])}` failed with exit status {error.returncode}; its output is above.")


if __name__ == "__main__":
    main()
