"""The interface that every sandbox backend offers.

A sandbox sees a read-only image, a writable home, /tmp and /var/tmp, and one writable copy at ROOT, which is a private
copy-on-write view of a stack of layers. It is used once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple, Protocol, Self

ROOT = "/kiln"
REPO = "repo"  # folders under ROOT
ENV = "env"
HOME = "/home/kiln"
UID = 1000
REFUSALS = "/run/patchkiln-egress/refusals"  # in a sandbox with an Egress: a sentence for each request that was refused

BackendName = Literal["docker", "bubblewrap"]
Resource = Literal["memory", "disk", "processes"]


class SandboxError(Exception):
    """The backend failed. The command and its files are not the cause."""


class SandboxUnavailable(SandboxError):
    """The backend, image or runtime is not there, so trying again will not help. The message says how to fix it."""


class EngineDown(SandboxUnavailable):
    """The engine does not answer. Unlike the other causes, this one may pass, as when the engine restarts."""


class UnknownPackage(Exception):
    """A system package that was asked for does not exist or cannot be installed. The registry did answer."""


class DiskFull(Exception):
    """The files do not fit within the sandbox's disk limit."""


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = 2 << 30
    cpus: float = 2.0  # capped at what the host has
    processes: int = 1024
    disk_bytes: int = 2 << 30  # for each writable folder. Files are in memory, so they count as memory too.
    output_bytes: int = 256 << 10  # kept for each command: its head and its tail


@dataclass(frozen=True)
class Egress:
    """Network access, only through a filtering proxy."""

    domains: tuple[str, ...] = ()  # empty: any public host
    private: tuple[str, ...] = ()  # loopback, private or link-local addresses, networks or hosts to allow
    ca_file: str | None = None
    upstream: str | None = field(default=None, repr=False)  # may hold a password


@dataclass(frozen=True)
class Outcome:
    # "aborted": ended because a command beside it timed out.
    ending: Literal["exited", "timed_out", "out_of_memory", "aborted"]
    exit_code: int | None
    log: str
    duration_ms: int
    exhausted: Resource | None = None  # what a command that failed had run out of
    file_bytes: int = 0  # of the memory that it ran out of, how much held files; 0 if that is not known

    @property
    def ok(self) -> bool:
        return self.ending == "exited" and self.exit_code == 0


Files = dict[str, tuple[int, bytes]]  # by path, the `st_mode` and the content


class Reader(Protocol):
    def read(self, paths: Iterable[str], limit: int) -> Files:
        """The `st_mode` and content (a link's target) of those paths that are files or links. Links are not followed.

        Content is cut after `limit + 1` bytes, so that the caller can tell that a file is too large.
        """


class Messages(NamedTuple):
    """A line of output that starts with `mark` is taken out of the log, and the rest of it is given to `receive`."""

    mark: bytes
    receive: Callable[[bytes], None]


@dataclass(frozen=True)
class Command:
    script: str  # for `sh -c`
    cwd: str = REPO  # relative to ROOT
    env: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    path: tuple[str, ...] = ()  # absolute folders to put before the image's PATH
    timeout: float = 600.0
    on_output: Callable[[bytes], None] | None = None  # live output, up to the output limit
    messages: Messages | None = None
    # Called if it exits, while the commands beside it may still run. A lack of memory is not known by then.
    on_exit: Callable[[Outcome, Reader], None] | None = None


@dataclass(frozen=True)
class Ahead:
    """What a sandbox that is started ahead does while it waits. Any other sandbox does none of it."""

    side_by_side: int = 1  # it gets ready to run this many commands at once
    commands: tuple[Command, ...] = ()  # are started as by `Sandbox.start`, and print something once they are ready


@dataclass(frozen=True)
class Spec:
    """Everything that is fixed when a sandbox starts. Equal specs may be served by the same pool."""

    image: str  # from Backend.pin
    layers: tuple[str, ...] = ()  # keys of built layers, lowest first
    limits: Limits = Limits()
    runtime: str | None = None  # not for a sandbox with an egress, which gets the engine's default
    egress: Egress | None = None  # None: only loopback
    ahead: Ahead = Ahead()
    background: bool = False  # nobody waits for it: it is never started ahead, and yields the CPU to others


class Terminal(Protocol):
    """The outer end of a pseudo-terminal on which a command runs. One thread may read while another types."""

    def output(self) -> Iterator[bytes]:
        """What the terminal shows, until the command ends."""

    def send(self, keys: bytes) -> None: ...

    def resize(self, rows: int, columns: int) -> None: ...

    def exit_code(self) -> int:
        """Call once the output has ended."""


class Sandbox(Reader, Protocol):
    """One throwaway sandbox. Paths are relative to ROOT unless they are absolute."""

    warm: bool  # it was started ahead

    def write(self, tar: IO[bytes], delete: Iterable[str] = ()) -> None:
        """Remove the `delete` paths with all below them, then unpack the seekable `tar` at ROOT, keeping its times."""

    def write_beside(self, tar: IO[bytes], delete: Iterable[str] = ()) -> None:
        """`write`, from another thread while commands run. It takes longer."""

    def run(self, commands: Sequence[Command]) -> list[Outcome]:
        """Run the commands side by side. A time-out kills every process in the sandbox; its files stay."""

    def start(self, command: Command) -> Callable[[], str]:
        """Start a command that lives as long as the sandbox. Returns a function that reads its log so far."""

    def terminal(self, command: Command, rows: int, columns: int) -> AbstractContextManager[Terminal]:
        """Start a command for a person to type at. Its time and its output have no limit."""

    def changed(self, ignoring: str | None = None) -> set[str]:
        """Paths that may differ from what the layers and `write` put there. Unchanged paths may be listed too.

        A path may be a folder that was removed, renamed or replaced: anything below it may then differ.
        Files that were written are each listed, also in such a folder. The folder `ignoring` is not looked into.
        """

    def copy(self, paths: Iterable[str], target: Self) -> int:
        """Make these paths, with all below them, in another sandbox as they are here, times included, or remove them
        there if they are not here. Returns their size.
        """

    def kill(self) -> None:
        """End every process now. Safe from any thread; calls under way raise SandboxError."""

    def close(self) -> None:
        """Kill the sandbox. It is removed in the background."""


class Backend(Protocol):
    """Makes sandboxes and keeps their layers. Safe across threads, and across processes with one data folder."""

    name: BackendName

    def pin(self, image: str | None, packages: Sequence[str] = (), egress: Egress | None = None) -> str:
        """An id for the image (None: the default) with these Debian packages. It changes when the image does."""

    def cache_image(self, image: str) -> None:
        """Make a pinned image's programs quicker to read for later sandboxes, if that can be done. It takes seconds."""

    def open(self, spec: Spec) -> Sandbox:
        """A fresh sandbox: one started ahead if there is one. Demand refills the pool, if the backend keeps one."""

    def one_job(self) -> AbstractContextManager[None]:
        """Put off replacing and removing used sandboxes, which would slow those that the job opens after them."""

    def start_ahead(self, spec: Spec) -> None:
        """Fill the pool for this spec, if the backend keeps one, and wait until its sandboxes have started."""

    def has_layer(self, key: str) -> bool: ...

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        """Unless the layer exists, run `build` in a sandbox and keep what it wrote under ROOT as layer `key`.

        Callers that arrive together share one build. If `build` raises, nothing is kept. The new layer is only ever
        used directly on top of `spec.layers`.
        """

    def drop_layer(self, key: str) -> None:
        """Remove the layer, once no sandbox uses it."""

    def retire(self, spec: Spec) -> None:
        """Remove the sandboxes started ahead for a spec that has been superseded."""

    def diagnose(self) -> list[tuple[str, bool, str]]:
        """What was tested, whether it works, and what was found or how to fix it."""

    def sweep(self, cache_bytes: int) -> None:
        """Remove what dead processes left, then the least recently used layers beyond `cache_bytes`."""

    def close(self) -> None:
        """Remove every sandbox of this process, and wait for that. Layers stay."""
