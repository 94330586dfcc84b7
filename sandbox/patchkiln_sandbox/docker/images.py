"""Finding Patchkiln's own images in the engine, and building those that are missing or out of date.

An image is labelled with its recipe's digest, and tagged with it as well as with `latest`. So two releases that share
an engine each find their own image, and do not take turns to replace the other's.
"""

import logging
import os
import re
import shlex
import shutil
import ssl
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from docker import APIClient
from docker.errors import APIError, NotFound
from filelock import Timeout

from patchkiln_sandbox.api import SandboxError, SandboxUnavailable
from patchkiln_sandbox.archive import archive
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, engine_errors
from patchkiln_sandbox.docker.recipes import DEBIAN, FROM, HOST, PREFIX, RECIPES, Recipe, Recipes
from patchkiln_sandbox.storage import digest, locked

SOURCES, PARENTS = "patchkiln.sources", "patchkiln.parents"  # labels
DEBIAN_REPOSITORY, SUITE = (PREFIX + DEBIAN).split(":")
SILENCE = 1800  # seconds for which a step of a build may print nothing
LOG_LINES = 30  # shown when a build fails

PIP_SETTINGS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
CA_SETTINGS = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
PROXY_SETTINGS = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")

# An index's URL may hold a password, and every file that a build copies stays in the engine's build cache. So does
# every build argument, except the predefined ones for proxies. Secret mounts would need BuildKit, which this API
# lacks. So pip's settings travel in a proxy argument that no recipe needs, and /host/env unpacks them.
CARRIER = "FTP_PROXY"
_UNPACK = f'eval "${CARRIER}"\nunset {CARRIER}\nexport PIP_NO_CACHE_DIR=1\n'

_STEP = re.compile(r"step (\d+)/(\d+) ?: RUN (?:\. /host/env && )?(.*)", re.IGNORECASE)

log = logging.getLogger(__name__)


class Images:
    """Progress is logged. Processes that share the data folder share one build of each image."""

    def __init__(self, api: APIClient, data_dir: Path, recipes: Recipes = RECIPES) -> None:
        self._api, self._folder, self._recipes = api, data_dir / "docker", recipes

    def ensure(self, name: str) -> str:
        """The id of the image that this release's recipe of that name makes. It is built if the engine lacks it."""
        with engine_errors(f"provide the image {PREFIX}{name}"):
            found = self._find(self._recipes[name])
        return str(found["Id"]) if found else self.build(name)

    def build(self, name: str) -> str:
        """Like `ensure`, but also build it if an image below it has been replaced, and make it the `latest`."""
        with engine_errors(f"build the image {PREFIX}{name}"):
            if name == DEBIAN:
                return self._debian()
            recipe = self._recipes[name]
            parents = {parent: self.build(parent) for parent in recipe.parents}
            labels = {SOURCES: recipe.digest, PARENTS: digest(parents)}
            with self._building(name):
                found = self._find(recipe)
                if found and labels.items() <= _labels(found).items():
                    image = str(found["Id"])
                else:
                    image = self._run_recipe(recipe, parents, labels)
                self._api.tag(image, PREFIX + name, "latest")
            return image

    def _find(self, recipe: Recipe) -> dict[str, Any] | None:
        """An image with no label is one that the user has put in the place of ours."""
        for tag in ("latest", recipe.digest):
            found = self._inspect(f"{recipe.name}:{tag}")
            if found and _labels(found).get(SOURCES) in (recipe.digest, None):
                return found
        return None

    def _inspect(self, name: str) -> dict[str, Any] | None:
        with suppress(NotFound):
            return dict(self._api.inspect_image(PREFIX + name))  # type: ignore[no-untyped-call]
        return None

    @contextmanager
    def _building(self, name: str) -> Iterator[None]:
        path = self._folder / "locks" / digest("build", name)
        with ExitStack() as lock:
            try:
                lock.enter_context(locked(path, wait=False))
            except Timeout:
                log.info("Waiting for another process to build %s%s", PREFIX, name)
                lock.enter_context(locked(path))
            yield

    def _run_recipe(self, recipe: Recipe, parents: dict[str, str], labels: dict[str, str]) -> str:
        name, tagged = PREFIX + recipe.name, f"{recipe.name}:{recipe.digest}"
        log.info("Building %s", name)
        # Parents are named by id, since another release may move their `latest` meanwhile.
        dockerfile = FROM.sub(lambda parent: parents[parent[1].decode()].encode(), recipe.files["Dockerfile"])
        files = recipe.files | {"Dockerfile": dockerfile} | host_files()
        modes = {path: (0o755 if content.startswith(b"#!") else 0o644, content) for path, content in files.items()}
        output = []
        for message in self._send(archive(modes, mtime=0, owner=0), PREFIX + tagged, labels):
            output.append(message.get("stream") or message.get("error", ""))
            if step := _STEP.match(output[-1]):
                log.info("Building %s, step %s of %s: %.50s", name, step[1], step[2], " ".join(step[3].split()))
            if "error" in message:
                advice = "A build uses the proxy variables, PIP_INDEX_URL and PIP_CERT of the process that starts it."
                raise self._failure(recipe.name, "".join(output), advice)
        if not (built := self._inspect(tagged)):
            raise SandboxError(f"The connection to Docker was cut while it built {name}.")
        log.info("Built %s", name)
        return str(built["Id"])

    def _send(self, context: IO[bytes], tag: str, labels: dict[str, str]) -> Iterator[dict[str, Any]]:
        try:
            # The host's network reaches whatever the host's own package tools reach.
            yield from self._api.build(
                fileobj=context,
                custom_context=True,
                tag=tag,
                labels=labels,
                buildargs=host_arguments(),
                network_mode="host",
                rm=True,
                forcerm=True,
                decode=True,
                timeout=SILENCE,
            )
        except ENGINE_ERRORS as error:  # its text may quote the request's URL, which holds the arguments
            reason = getattr(error, "explanation", None) or type(error).__name__
            raise SandboxError(f"Docker could not build {tag}: {reason}") from None

    def _debian(self) -> str:
        with self._building(DEBIAN):
            if not self._inspect(DEBIAN):
                official = os.environ.get("PATCHKILN_DEBIAN_IMAGE") or f"debian:{SUITE}-slim"
                log.info("Pulling %s", official)
                try:
                    self._pull(official)
                except (SandboxError, *ENGINE_ERRORS) as error:
                    self._bootstrap(f"{official} could not be pulled: {getattr(error, 'explanation', None) or error}")
            if not (found := self._inspect(DEBIAN)):
                raise SandboxError(f"Docker did not keep {PREFIX}{DEBIAN}.")
        return str(found["Id"])

    def _pull(self, official: str) -> None:
        pull(self._api, official)
        self._api.tag(official, DEBIAN_REPOSITORY, SUITE)

    def _bootstrap(self, why: str) -> None:
        if not shutil.which("mmdebstrap"):
            raise SandboxUnavailable(
                f"{why}\nSet PATCHKILN_DEBIAN_IMAGE to a copy of it that the engine can pull, "
                "or install mmdebstrap, which makes one from Debian's packages."
            )
        log.info("Making Debian with mmdebstrap, since %s", why)
        unwanted = [f"path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")]
        options = [*unwanted, "path-include=/usr/share/doc/*/copyright", "force-unsafe-io"]
        command = ["mmdebstrap", "--variant=apt", "--format=tar", *(f"--dpkgopt={one}" for one in options), SUITE, "-"]
        with tempfile.TemporaryFile() as tar:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=tar, stderr=subprocess.PIPE)
            if done.returncode:
                raise self._failure("base", done.stderr.decode(errors="replace"), why)
            tar.seek(0)
            self._api.import_image(tar, DEBIAN_REPOSITORY, SUITE)

    def _failure(self, name: str, output: str, advice: str) -> SandboxUnavailable:
        """The message may become a job's result, so it holds no credential."""
        text = _without_credentials(re.sub(r"\x1b\[[\d;]*m", "", output))
        path = self._folder / f"build-{name}.log"
        path.write_text(text, errors="replace")
        end = "\n".join([line for line in text.splitlines() if line.strip()][-LOG_LINES:])
        return SandboxUnavailable(
            f"The image {PREFIX}{name} could not be built. The end of {path}:\n{end}\n"
            f"{advice}\nTo try again, run `patchkiln images build {name}`."
        )


def pull(api: APIClient, image: str) -> None:
    """Raises SandboxError with the engine's reason. Once a pull has begun, that comes as a line of its progress."""
    try:
        for message in api.pull(image, stream=True, decode=True):
            if reason := message.get("error") or message.get("errorDetail", {}).get("message"):
                raise SandboxError(reason)
    except APIError as error:
        raise SandboxError(str(error.explanation)) from error


def _labels(image: dict[str, Any]) -> dict[str, str]:
    return (image["Config"] or {}).get("Labels") or {}


def _from_environment(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _exports(settings: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())


def host_arguments() -> dict[str, str]:
    """This machine's proxies and package index, as build arguments that the engine does not record."""
    return _from_environment(PROXY_SETTINGS) | {CARRIER: _exports(_from_environment(PIP_SETTINGS))}


def host_files() -> dict[str, bytes]:
    """What a recipe's throwaway stage copies in order to use this machine's package index and certificates."""
    bundles = filter(None, [*map(os.environ.get, CA_SETTINGS), ssl.get_default_verify_paths().cafile])
    bundle = next(filter(Path.is_file, map(Path, bundles)), None)
    # Only the certificates, since a PEM file may hold a private key too.
    certificates = CERTIFICATE.findall(bundle.read_bytes()) if bundle else []
    trust = dict.fromkeys(CA_SETTINGS if certificates else (), f"/{HOST}/ca.pem")
    return {f"{HOST}/env": (_UNPACK + _exports(trust)).encode(), f"{HOST}/ca.pem": b"\n".join([*certificates, b""])}


def _without_credentials(text: str) -> str:
    """pip hides the password in a URL, but some indexes take a token as the user's name or in the path."""
    for setting in _from_environment(PIP_SETTINGS).values():
        for url in setting.split():
            with suppress(ValueError):
                parts = urlsplit(url)
                if parts.netloc and (path := parts.path.rstrip("/").removesuffix("/simple")):
                    text = text.replace(path, "/****")
    return re.sub(r"(?<=://)[^\s/]+@", "****@", text)
