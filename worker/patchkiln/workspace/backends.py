"""Choose a sandbox backend, loading only the one that is used."""

from pathlib import Path
from typing import assert_never

from patchkiln_sandbox.api import Backend, BackendName, SandboxUnavailable


def make_backend(kind: BackendName, data_dir: Path, pool_size: int = 0, pool_idle: float = 0) -> Backend:
    match kind:
        case "docker":
            from patchkiln_sandbox.docker.backend import DockerBackend

            return DockerBackend(data_dir, pool_size=pool_size, pool_idle=pool_idle)
        case "bubblewrap":
            from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend

            return BubblewrapBackend(data_dir)
        case _:
            assert_never(kind)


def ping_backend(kind: BackendName) -> None:
    """Raises EngineDown if the backend has an engine, and that does not answer."""
    if kind == "docker":
        from patchkiln_sandbox.docker.engine import connect

        connect().close()


def any_backend(data_dir: Path) -> Backend:
    """Docker if an engine answers, else bubblewrap, which refuses a policy that names an image."""
    try:
        return make_backend("docker", data_dir)
    except SandboxUnavailable as no_docker:
        try:
            return make_backend("bubblewrap", data_dir)
        except SandboxUnavailable as no_bubblewrap:
            raise SandboxUnavailable(f"Checks run only in a sandbox.\n{no_docker}\n{no_bubblewrap}") from None
