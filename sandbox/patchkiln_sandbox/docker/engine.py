"""The Docker engine: connecting to it, making labelled volumes and containers, and attaching to their streams.

Podman serves the same API. The few places where it needs other words ask `is_podman`.
"""

import re
import secrets
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.errors import APIError, DockerException, NotFound
from docker.types import Mount
from requests import PreparedRequest, Response
from urllib3.exceptions import HTTPError

from patchkiln_sandbox.api import UID, EngineDown, SandboxError, SandboxUnavailable, Terminal
from patchkiln_sandbox.cache import Volume
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.supervised.container import Container
from patchkiln_sandbox.supervised.shell import BULK_TIMEOUT, Shell, ShellTimeout, StreamEnded

KIND = "patchkiln"
INSTALLATION = "patchkiln.installation"
OWNER = "patchkiln.owner"

TIMEOUT = 60  # seconds for which the engine may be silent
HARMLESS = re.compile("platform|IPv4 forwarding")  # any other warning may mean that a limit was dropped
ENGINE_ERRORS = (DockerException, HTTPError, OSError)  # those of `requests` are OSErrors
PAGE = 4096  # bytes

_podman_clients: WeakSet[docker.APIClient] = WeakSet()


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
            about = greeter.get(f"{greeter.base_url}/_ping", timeout=TIMEOUT).headers
        api = docker.from_env(version=about.get("Api-Version"), timeout=TIMEOUT).api
    except ENGINE_ERRORS as error:
        raise (SandboxUnavailable if "Permission denied" in str(error) else EngineDown)(
            f"No Docker engine answers. Start one, or set DOCKER_HOST, and check that this user may use it. ({error})"
        ) from error
    if "Libpod-Api-Version" in about:
        _podman_clients.add(api)
    if api.base_url.startswith("http+docker"):
        api.trust_env = False  # looking for proxy settings is half the cost of a call
    send = api.send

    def send_with_timeout(request: PreparedRequest, **options: Any) -> Response:
        return send(request, **options | {"timeout": options.get("timeout") or TIMEOUT})

    api.send = send_with_timeout  # type: ignore[method-assign]  # attach and pull would wait for ever
    return api


class Engine:
    """Labels everything that it makes with its installation and owner, so that a sweep can find it."""

    def __init__(self, api: docker.APIClient, owner: Owner) -> None:
        self.api = api
        self.owner = owner
        self.is_podman = api in _podman_clients

    def labels(self, kind: str) -> dict[str, str]:
        return {KIND: kind, INSTALLATION: self.owner.installation, OWNER: self.owner.id}

    def image(self, name: str) -> dict[str, Any]:
        return dict(self.api.inspect_image(name))  # type: ignore[no-untyped-call]

    def create_volume(self, kind: str, labels: dict[str, str] | None = None, **options: str) -> Volume:
        made = self.api.create_volume(_name(kind), "local", options, self.labels(kind) | (labels or {}))
        return Volume(made["Name"], made["Mountpoint"])

    def create_tmpfs_volume(self, kind: str, size: int) -> Volume:
        # Podman 4.3 takes `size` for a quota on its own disk.
        limit = f"nr_blocks={size // PAGE}" if self.is_podman else f"size={size}"
        return self.create_volume(kind, type="tmpfs", device="tmpfs", o=limit)

    def tmpfs(self, size: int, mode: str = "755") -> str:
        """The options for an empty tmpfs that belongs to the container's user."""
        owner = "U,notmpcopyup" if self.is_podman else f"uid={UID},gid={UID}"
        return f"exec,size={size},mode={mode},{owner}"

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
        # If the volume has been removed, the engine makes an empty one. These labels let a sweep find that.
        return Mount(target, volume.name, read_only=not writable, no_copy=not fill, labels=self.labels("stray"))

    def create_container(
        self, kind: str, image: str, entrypoint: Sequence[str], host: dict[str, Any], **config: Any
    ) -> str:
        """By default it has no privileges or network, and ignores the image's entry point and health check."""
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
        dropped = [warning for warning in made.get("Warnings") or () if not HARMLESS.search(warning)]
        if dropped:
            self.remove_container(container)
            raise SandboxUnavailable(
                f"Docker cannot enforce the sandbox's limits: {' '.join(dropped)} "
                "Turn on the memory (with swap), cpu and pids cgroup controllers for the engine."
            )
        return container

    def remove_container(self, container: str, tries: int = 5) -> None:
        with suppress(NotFound):
            try:
                self.api.remove_container(container, v=True, force=True)
            except APIError as error:
                if error.status_code == 409:  # someone else is removing it
                    self.api.wait(container, timeout=TIMEOUT, condition="removed")
                elif tries > 1 and "container state improper" in str(error.explanation):
                    self.remove_container(container, tries - 1)  # it ended by itself just as Podman went to kill it
                else:
                    raise

    @contextmanager
    def holding(self, image: str, volume: Volume, target: str) -> Iterator[str]:
        """A container that is never started, through which files go into a volume."""
        mounts = [self.mount(volume, target, writable=True)]
        # Podman looks up the container's user even for this, and the image's own may not exist.
        container = self.create_container("loader", image, ["sh"], {"Mounts": mounts}, User=f"{UID}:{UID}")
        try:
            yield container
        finally:
            self.remove_container(container)


def _name(kind: str) -> str:
    return f"patchkiln-{kind}-{secrets.token_hex(8)}"


FRAME = struct.Struct(">BxxxL")  # the channel and the size of what follows


class AttachedShell(Shell):
    """A shell at the other end of one of the engine's attached streams."""

    def __init__(self, stream: Any) -> None:
        super().__init__(getattr(stream, "_sock", stream))
        self._stream = stream
        self._buffer = bytearray()

    def close(self) -> None:
        self.hang_up()
        self._stream._response.close()
        super().close()

    def _receive(self) -> tuple[int, bytes]:
        self._fill(FRAME.size)
        channel, size = FRAME.unpack_from(self._buffer)
        end = FRAME.size + size
        self._fill(end)
        data = bytes(self._buffer[FRAME.size : end])
        del self._buffer[:end]
        return channel, data

    def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            try:
                left = self._deadline - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                self._socket.settimeout(left)
                data = self._socket.recv(1 << 16)
            except TimeoutError:
                raise ShellTimeout("The sandbox did not answer in time.") from None
            except OSError as error:
                raise StreamEnded(f"The sandbox has gone: {error}") from error
            if not data:
                raise StreamEnded("The sandbox has gone: its container was stopped, or the connection to it was cut.")
            self._buffer += data


class _ExecTerminal:
    """Implements `api.Terminal`. With a terminal, the engine's stream has no frames."""

    def __init__(self, api: docker.APIClient, container: str, script: str) -> None:
        # The script waits for a line, for the reason that DIRECT gives. By then the terminal has its size, too.
        command = ["/bin/sh", "-c", f"read -r _ && {script}"]
        # The engine holds back the start of its keys for detaching, and by default that is Ctrl-P, which shells use.
        self._api, keys = api, "ctrl-@,ctrl-^,ctrl-_,ctrl-@"
        self._id = api.exec_create(container, command, stdin=True, tty=True, detach_keys=keys)["Id"]
        self._stream: Any = api.exec_start(self._id, tty=True, socket=True)
        self._socket: Any = getattr(self._stream, "_sock", self._stream)
        self._socket.settimeout(None)

    def output(self) -> Iterator[bytes]:
        with suppress(OSError):
            yield from iter(lambda: self._socket.recv(1 << 16), b"")

    def send(self, keys: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(keys)

    def resize(self, rows: int, columns: int) -> None:
        with suppress(*ENGINE_ERRORS):  # the command may have ended
            self._api.exec_resize(self._id, rows, columns)

    def exit_code(self) -> int:
        with engine_errors("inspect a command"):
            state = self._api.exec_inspect(self._id)
        if state["Running"]:
            raise StreamEnded("The connection to the terminal was cut.")
        return int(state["ExitCode"])

    def close(self) -> None:
        self._stream._response.close()
        self._socket.close()


class DockerContainer(Container[AttachedShell]):
    def __init__(self, engine: Engine, kind: str, image: str, host: dict[str, Any], **config: Any) -> None:
        # gVisor neither runs an execute-only file nor hides a process from the others in its container.
        super().__init__(shielded=not host.get("Runtime"))
        self._engine = engine
        self.id = engine.create_container(kind, image, self._supervisor, host, **config)

    def start(self, first_request: str) -> None:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        self._shells.append(AttachedShell(self._engine.api.attach_socket(self.id, streams)))
        self._engine.api.start(self.id)
        self.shell.start()
        status, output = self.shell.call(first_request, BULK_TIMEOUT)
        if status:
            raise SandboxError(f"The sandbox could not be set up (status {status}). {output.decode(errors='replace')}")

    def _exec(self, command: Sequence[str], env: dict[str, str]) -> tuple[Shell, str]:
        with engine_errors("start a command"):
            exec_id: str = self._engine.api.exec_create(self.id, [*command], stdin=True, environment=env)["Id"]
            shell = AttachedShell(self._engine.api.exec_start(exec_id, socket=True))
        self._shells.append(shell)
        return shell, exec_id

    def exit_code(self, exec_id: str) -> int | None:
        with engine_errors("inspect a command"):
            state = self._engine.api.exec_inspect(exec_id)
        return None if state["Running"] else state["ExitCode"]

    @contextmanager
    def terminal(self, script: str, rows: int, columns: int) -> Iterator[Terminal]:
        with engine_errors("start a terminal"):
            terminal = _ExecTerminal(self._engine.api, self.id, script)
        with closing(terminal):
            terminal.resize(rows, columns)
            terminal.send(b"\n")
            yield terminal

    def died_of_memory(self) -> bool:
        if self._killed:
            return False
        with suppress(*ENGINE_ERRORS):
            self._engine.api.wait(self.id, timeout=2)
            return bool(self._engine.api.inspect_container(self.id)["State"]["OOMKilled"])
        return False

    def _kill(self) -> None:
        def kill() -> None:
            with suppress(*ENGINE_ERRORS):
                self._engine.api.kill(self.id)

        # The engine answers only once it has cleaned up, and a verdict may be waiting.
        threading.Thread(target=kill, name="sandbox-kill", daemon=True).start()

    def remove(self) -> None:
        self._killed = True
        for shell in self._shells:
            shell.close()
        self._engine.remove_container(self.id)
