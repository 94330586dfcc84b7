"""The Docker engine, as one owner uses it."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.errors import APIError, DockerException, NotFound
from docker.types import Mount
from requests import PreparedRequest, Response
from urllib3.exceptions import HTTPError

from patchkiln_sandbox.api import SandboxError, SandboxUnavailable
from patchkiln_sandbox.owner import Owner

KIND = "patchkiln"
INSTALLATION = "patchkiln.installation"
OWNER = "patchkiln.owner"

PATIENCE = 60  # seconds for which the engine may be silent
HARMLESS = re.compile("platform|IPv4 forwarding")  # any other warning may be of a limit that was dropped
ENGINE_ERRORS = (DockerException, HTTPError, OSError)  # those of `requests` are OSErrors


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except ENGINE_ERRORS as error:
        raise SandboxError(f"Docker could not {doing}: {getattr(error, 'explanation', None) or error}") from error


def connect() -> docker.APIClient:
    try:
        # The client would ask /version, for which the engine runs several programs. /_ping is ten times as quick.
        with docker.from_env(version=MINIMUM_DOCKER_API_VERSION).api as greeter:
            version = greeter.get(f"{greeter.base_url}/_ping", timeout=PATIENCE).headers.get("Api-Version")
        api = docker.from_env(version=version, timeout=PATIENCE).api
    except ENGINE_ERRORS as error:
        raise SandboxUnavailable(
            f"No Docker engine answers. Start one, or set DOCKER_HOST, and check that this user may use it. ({error})"
        ) from error
    if api.base_url.startswith("http+docker"):
        api.trust_env = False  # looking for proxy settings is half the cost of a call
    send = api.send

    def send_with_timeout(request: PreparedRequest, **options: Any) -> Response:
        return send(request, **options | {"timeout": options.get("timeout") or PATIENCE})

    api.send = send_with_timeout  # type: ignore[method-assign]  # attach and pull would wait for ever
    return api


class Volume(NamedTuple):
    name: str
    path: str  # on the engine's host, which need not be ours


class Engine:
    """Labels all that it makes."""

    def __init__(self, api: docker.APIClient, owner: Owner) -> None:
        self.api = api
        self.owner = owner

    def labels(self, kind: str) -> dict[str, str]:
        return {KIND: kind, INSTALLATION: self.owner.installation, OWNER: self.owner.id}

    def image(self, name: str) -> dict[str, Any]:
        return dict(self.api.inspect_image(name))  # type: ignore[no-untyped-call]

    def create_volume(self, kind: str, labels: dict[str, str] | None = None, **options: str) -> Volume:
        made = self.api.create_volume(_name(kind), "local", options, self.labels(kind) | (labels or {}))
        return Volume(made["Name"], made["Mountpoint"])

    def remove_volume(self, name: str) -> bool:
        """False if a container still uses it."""
        try:
            self.api.remove_volume(name)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
            return error.status_code == 404
        return True

    def mount(self, volume: Volume, target: str, *, writable: bool = False, fill: bool = False) -> Mount:
        # The engine makes a missing volume anew, and gives it these labels.
        return Mount(target, volume.name, read_only=not writable, no_copy=not fill, labels=self.labels("stray"))

    def create_container(
        self, kind: str, image: str, entrypoint: Sequence[str], host: dict[str, Any], **config: Any
    ) -> str:
        """Unless `host` and `config` differ: no privileges or network, and the image has no say in what runs."""
        body = {
            "Image": image,
            "Entrypoint": entrypoint,
            "Cmd": [],
            "WorkingDir": "/",
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": self.labels(kind),
            "OpenStdin": True,
            "StdinOnce": True,  # stdin ends when our connection does
            "NetworkDisabled": "NetworkMode" not in host,  # saves 100 ms over the "none" network alone
            "HostConfig": {
                "NetworkMode": "none",
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges"],
                "ReadonlyRootfs": True,
                "IpcMode": "private",
                "Init": False,
                "LogConfig": {"Type": "none"},
                **host,
            },
            **config,
        }
        made = self.api.create_container_from_config(body, _name(kind))  # type: ignore[no-untyped-call]
        container: str = made["Id"]
        if dropped := [warning for warning in made.get("Warnings") or () if not HARMLESS.search(warning)]:
            self.remove_container(container)
            raise SandboxUnavailable(
                f"Docker cannot enforce the sandbox's limits: {' '.join(dropped)} "
                "Turn on the memory (with swap), cpu and pids cgroup controllers for the engine."
            )
        return container

    def remove_container(self, container: str) -> None:
        with suppress(NotFound):
            try:
                self.api.remove_container(container, v=True, force=True)
            except APIError as error:
                if error.status_code != 409:
                    raise
                self.api.wait(container, timeout=PATIENCE, condition="removed")  # someone else is removing it

    @contextmanager
    def holding(self, image: str, volume: Volume, target: str) -> Iterator[str]:
        """A container that is never started, through which files go into a volume."""
        mounts = [self.mount(volume, target, writable=True)]
        container = self.create_container("loader", image, ["sh"], {"Mounts": mounts})
        try:
            yield container
        finally:
            self.remove_container(container)


def _name(kind: str) -> str:
    return f"patchkiln-{kind}-{secrets.token_hex(8)}"
