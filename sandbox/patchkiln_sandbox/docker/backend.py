"""The Docker backend: it joins the launcher, the pool and the layer cache, and sweeps up after dead processes."""

import platform
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from docker.errors import APIError, ImageNotFound

from patchkiln_sandbox.api import BackendName, Command, Egress, Sandbox, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.cache import MAIN, CacheEntry, LayerCache
from patchkiln_sandbox.docker.engine import INSTALLATION, KIND, OWNER, Engine, connect, engine_errors
from patchkiln_sandbox.docker.images import Images, pull
from patchkiln_sandbox.docker.launcher import DockerLauncher, NoOverlay
from patchkiln_sandbox.docker.packages import PackageImages
from patchkiln_sandbox.docker.pool import Pool
from patchkiln_sandbox.docker.recipes import PREFIX, RECIPES
from patchkiln_sandbox.docker.volumes import BLANK_UPPER, ENTRY, DockerVolumes, ensure_image_copy
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.storage import digest, write_atomically
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

DEFAULT_IMAGE = "patchkiln/python"
SPARE_SCRATCHES = 4
RENEWAL = 2.0  # seconds within which a live owner takes its lock again after the data folder is deleted
CONTROLLERS = {"memory": "MemoryLimit", "swap": "SwapLimit", "cpu": "CpuCfsQuota", "pids": "PidsLimit"}
PLAIN = "not on this engine, so each sandbox copies the whole tree; a rootful engine on Linux is faster"

T = TypeVar("T")


class DockerBackend:
    name: BackendName = "docker"

    def __init__(
        self, data_dir: Path, *, pool_size: int = 0, pool_idle: float = 300, copy_on_write: bool | None = None
    ) -> None:
        api = connect()
        self._data_dir = data_dir
        self._engine = Engine(api, Owner(data_dir))
        self._cache = LayerCache(data_dir / "docker", DockerVolumes(self._engine))
        self._launcher = DockerLauncher(self._engine, self._cache)
        self._pool = Pool(lambda spec: self._falling_back(spec, partial(self._launch, spec)), pool_size)
        self._packages = PackageImages(self._engine, data_dir / "docker")
        # Assume that overlays work. If one fails, a marker file says so for this engine version and kernel.
        self._plain_marker = data_dir / "docker" / f"plain-{digest(api.base_url, api.api_version, platform.release())}"
        self._may_fall_back = copy_on_write is None
        self._overlay = not self._plain_marker.exists() if copy_on_write is None else copy_on_write
        self._closed = threading.Event()
        self._maintenance = threading.Thread(
            target=self._maintain, args=(pool_idle,), name="sandbox-maintenance", daemon=True
        )
        self._maintenance.start()

    def pin(self, image: str | None, packages: Sequence[str] = (), egress: Egress | None = None) -> str:
        image = image or DEFAULT_IMAGE
        recipe = RECIPES.named(image)
        image_id = Images(self._engine.api, self._data_dir).ensure(recipe) if recipe else self._other_image(image)
        return self._packages.ensure(image_id, packages, egress or Egress()) if packages else image_id

    def cache_image(self, image: str) -> None:
        with engine_errors("copy an image"):
            ensure_image_copy(self._engine, self._cache, image)

    def open(self, spec: Spec) -> Sandbox:
        self._cache.require(_entry_names(spec, self._overlay), verify=False)  # a spare may hold a dropped layer
        return self._pool.take(spec)

    def one_job(self) -> AbstractContextManager[None]:
        return self._pool.one_job()

    def start_ahead(self, spec: Spec) -> None:
        self._pool.fill(spec)

    def has_layer(self, key: str) -> bool:
        return self._cache.find(_entry_name(key, self._overlay), verify=not self._pool.holds(key)) is not None

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        def attempt(overlay: bool) -> None:
            fill = partial(self._fill_layer, spec, build, overlay)
            self._cache.ensure(_entry_name(key, overlay), _entry_names(spec, overlay), fill)

        self._falling_back(spec, attempt)

    def drop_layer(self, key: str) -> None:
        self._pool.discard(lambda spare: key in spare.spec.layers)
        self._cache.drop(_entry_name(key, self._overlay))

    def retire(self, spec: Spec) -> None:
        self._pool.discard(lambda spare: spare.spec == spec)

    def sweep(self, cache_bytes: int) -> None:
        with engine_errors("remove leftovers"):
            _remove_leftovers(self._engine, self._data_dir)
            self._cache.sweep(cache_bytes)
            self._packages.remove_unused()

    def diagnose(self) -> list[tuple[str, bool, str]]:
        findings = []
        step = "Docker engine"
        try:
            with engine_errors("describe itself"):
                info = self._engine.api.info()
            findings.append((step, True, f"{info['ServerVersion']}, with runtimes {', '.join(info['Runtimes'])}"))
            missing = ", ".join(name for name, key in CONTROLLERS.items() if not info.get(key))
            advice = f"turn on these cgroup controllers for the engine: {missing}"
            findings.append(
                ("Limits", not missing, advice if missing else "memory, CPU, processes, disk, time and output")
            )

            step = "Default image"
            spec = Spec(self.pin(None))
            findings.append((step, True, spec.image[:19]))

            step = "Sandbox"
            with closing(self.open(spec)) as sandbox:
                [outcome] = sandbox.run([Command("echo >probe && echo >/tmp/probe && echo >~/probe", timeout=30)])
            findings.append((step, outcome.ok, "runs a command" if outcome.ok else outcome.log or outcome.ending))
            findings.append(("Copy-on-write", True, "in use" if self._overlay else PLAIN))
        except SandboxError as error:
            findings.append((step, False, str(error)))
        return findings

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._maintenance.join()
        with self._launcher.scratches.closing():
            self._pool.close()
        self._engine.owner.close()
        self._engine.api.close()

    def _launch(self, spec: Spec, overlay: bool) -> SupervisedSandbox:
        return self._launcher.launch(spec, self._cache.require(_entry_names(spec, overlay)), overlay=overlay)

    def _fill_layer(
        self, spec: Spec, build: Callable[[Sandbox], None], overlay: bool, entry: CacheEntry, layers: list[CacheEntry]
    ) -> None:
        """The build runs in an ordinary sandbox, within its limits. A second sandbox copies the result to disk."""
        with closing(self._pool.lend(self._launcher.launch(spec, layers, overlay=overlay), spec)) as builder:
            build(builder)
            with engine_errors("keep a layer"):
                entry.volumes[MAIN] = self._engine.create_volume("layer", {ENTRY: entry.name})
                with self._engine.holding(spec.image, entry.volume, "/.patchkiln") as loader:
                    self._engine.api.put_archive(loader, "/.patchkiln", BLANK_UPPER)
                copier = self._launcher.launch(replace(spec, egress=None), layers, overlay=overlay, into=entry.volume)
                with ThreadPoolExecutor(1) as thread, closing(copier):
                    entry.size = builder.export(copier)
                    thread.submit(builder.remove)  # now, so that the next sandbox can reuse its scratch volume

    def _falling_back(self, spec: Spec, attempt: Callable[[bool], T]) -> T:
        """Call `attempt(overlay)`. If the engine cannot mount any overlay, use plain copies from now on."""
        try:
            return attempt(self._overlay)
        except NoOverlay:
            if not self._may_fall_back or (spec.layers and self._mounts_overlay(Spec(spec.image))):
                raise
        self._overlay = False
        write_atomically(self._plain_marker, "")
        return attempt(False)

    def _mounts_overlay(self, spec: Spec) -> bool:
        with suppress(NoOverlay):
            self._launch(spec, True).remove()
            return True
        return False

    def _other_image(self, image: str) -> str:
        """The id of an image that is not one of ours. It is pulled if the engine lacks it."""
        with engine_errors(f"provide the image {image}"):
            try:
                return str(self._engine.image(image)["Id"])
            except ImageNotFound:
                self._pull(image)
                return str(self._engine.image(image)["Id"])
            except APIError as error:
                if error.status_code == 400:
                    raise SandboxUnavailable(f"{image!r} is not the name of an image: {error.explanation}") from error
                raise

    def _pull(self, image: str) -> None:
        if image.startswith(PREFIX):  # anyone could publish an image of that name
            ours = ", ".join(PREFIX + name for name in RECIPES.names)
            raise SandboxUnavailable(f"There is no image {image}. Patchkiln's own are {ours}.")
        try:
            pull(self._engine.api, image)
        except SandboxError as error:
            raise SandboxUnavailable(f"There is no image {image}, and it could not be pulled: {error}") from error

    def _maintain(self, idle: float) -> None:
        """Renew the owner's lock, and remove the spares that have been idle for too long."""
        while not self._closed.wait(min(RENEWAL, max(idle / 2, 0.05))):
            with suppress(OSError):
                self._engine.owner.renew()
            self._pool.discard(lambda spare: time.monotonic() - spare.since > idle)
            self._launcher.scratches.expire(idle, keep=SPARE_SCRATCHES)


def _entry_name(key: str, overlay: bool) -> str:
    return digest("layer", key, overlay)


def _entry_names(spec: Spec, overlay: bool) -> list[str]:
    return [_entry_name(key, overlay) for key in spec.layers]


def _remove_leftovers(engine: Engine, data_dir: Path) -> None:
    """Remove the containers and volumes of this installation's dead owners, except those of the layer cache."""
    api = engine.api
    labels = f"{INSTALLATION}={engine.owner.installation}"
    containers = api.containers(all=True, filters={"label": labels})
    volumes = api.volumes(filters={"label": labels})["Volumes"] or []
    with_lock_file = {path.name for path in data_dir.glob("owners/*")}
    spared = engine.owner.living()
    if _is_new(data_dir):  # the folder may have been deleted, and a live owner may not have renewed its lock yet
        spared |= {c["Labels"].get(OWNER) for c in containers if c["State"] == "running"} - with_lock_file

    # Podman keeps a container for as long as another shares its network.
    for container in sorted(containers, key=lambda one: one["Labels"].get(KIND) == "egress"):
        if container["Labels"].get(OWNER) not in spared and not _inherited(container["Labels"]):
            with suppress(APIError):
                engine.remove_container(container["Id"])
    for volume in volumes:
        if ENTRY not in volume["Labels"] and volume["Labels"].get(OWNER) not in spared:
            with suppress(APIError):
                engine.remove_volume(volume["Name"])


def _inherited(labels: dict[str, str]) -> bool:
    """Whether it is a user's own container, which has our labels only because its image has added packages."""
    return labels.get(KIND) == "packages" and "patchkiln.packages" in labels


def _is_new(data_dir: Path) -> bool:
    try:
        return time.time() - (data_dir / "installation").stat().st_mtime < 5 * RENEWAL
    except FileNotFoundError:
        return True
