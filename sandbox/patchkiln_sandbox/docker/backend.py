"""The Docker backend."""

import platform
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from docker.errors import APIError, ImageNotFound

from patchkiln_sandbox.api import Egress, Sandbox, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.docker.engine import Engine, Volume, connect, engine_errors
from patchkiln_sandbox.docker.janitor import RENEWAL, remove_leftovers
from patchkiln_sandbox.docker.kit import BLANK_UPPER
from patchkiln_sandbox.docker.launcher import Launcher, NoOverlay
from patchkiln_sandbox.docker.packages import PackageImages
from patchkiln_sandbox.docker.pool import Pool
from patchkiln_sandbox.docker.store import Entry, Store
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.storage import digest, write_atomically
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

DEFAULT_IMAGE = "patchkiln/python"
SPARE_SCRATCHES = 4

T = TypeVar("T")


class DockerBackend:
    name: Literal["docker", "bubblewrap"] = "docker"

    def __init__(
        self, data_dir: Path, *, pool_size: int = 0, pool_idle: float = 300, copy_on_write: bool | None = None
    ) -> None:
        api = connect()
        self._data_dir = data_dir
        self._engine = Engine(api, Owner(data_dir))
        self._store = Store(self._engine, data_dir / "docker")
        self._launcher = Launcher(self._engine, self._store)
        self._pool = Pool(lambda spec: self._falling_back(spec, partial(self._launch, spec)), pool_size)
        self._packages = PackageImages(self._engine, data_dir / "docker")
        # Overlays are taken to work until one fails. That is then noted, for this engine version and kernel.
        self._plain_note = data_dir / "docker" / f"plain-{digest(api.base_url, api.api_version, platform.release())}"
        self._may_fall_back = copy_on_write is None
        self._overlay = not self._plain_note.exists() if copy_on_write is None else copy_on_write
        self._closed = threading.Event()
        self._tender = threading.Thread(target=self._tend, args=(pool_idle,), name="sandbox-tend", daemon=True)
        self._tender.start()

    def pin(self, image: str | None, packages: Sequence[str] = (), egress: Egress | None = None) -> str:
        image = image or DEFAULT_IMAGE
        with engine_errors(f"provide the image {image}"):
            try:
                image_id: str = self._engine.image(image)["Id"]
            except ImageNotFound:
                self._pull(image)
                image_id = self._engine.image(image)["Id"]
            except APIError as error:
                if error.status_code == 400:
                    raise SandboxUnavailable(f"{image!r} is not the name of an image: {error.explanation}") from error
                raise
        return self._packages.ensure(image_id, packages, egress or Egress()) if packages else image_id

    def open(self, spec: Spec) -> Sandbox:
        self._layers(spec, self._store.recorded, self._overlay)
        return self._pool.take(spec)

    def has_layer(self, key: str) -> bool:
        find = self._store.recorded if self._pool.holds(key) else self._store.get
        with engine_errors("look for a layer"):
            return find(_entry_name(key, self._overlay)) is not None

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        # The build has the limits of any sandbox. Only what it leaves is copied to disk, by a second one.
        def fill(overlay: bool, entry: Entry, new_volume: Callable[[], Volume]) -> None:
            with closing(self._pool.lend(self._launch(spec, overlay))) as builder:
                build(builder)
                with engine_errors("keep a layer"):
                    layers = self._layers(spec, self._store.recorded, overlay)
                    names = (_entry_name(lower, overlay) for lower in spec.layers)
                    entry.below = {name: layer.volume.name for name, layer in zip(names, layers, strict=True)}
                    entry.volumes[""] = new_volume()
                    entry.size = self._keep(builder, replace(spec, egress=None), layers, overlay, entry.volume)

        self._falling_back(
            spec, lambda overlay: self._store.ensure(_entry_name(key, overlay), "layer", partial(fill, overlay))
        )

    def drop_layer(self, key: str) -> None:
        self._pool.discard(lambda spare: key in spare.spec.layers)
        with engine_errors("remove a layer"):
            self._store.drop(_entry_name(key, self._overlay))

    def retire(self, spec: Spec) -> None:
        self._pool.discard(lambda spare: spare.spec == spec)

    def sweep(self, cache_bytes: int) -> None:
        with engine_errors("remove leftovers"):
            remove_leftovers(self._engine, self._store, self._data_dir)
            self._store.trim(cache_bytes)
            self._packages.remove_unused()

    def diagnose(self) -> list[tuple[str, bool, str]]:
        """What was tested, whether it is well, and the detail or how to mend it."""
        from patchkiln_sandbox.docker.diagnosis import diagnose

        return diagnose(self._engine.api, self, lambda: self._overlay)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._tender.join()
        with self._launcher.scratches.closing():
            self._pool.close()
        self._engine.owner.close()
        self._engine.api.close()

    def _launch(self, spec: Spec, overlay: bool) -> SupervisedSandbox:
        return self._launcher.launch(spec, self._layers(spec, self._store.get, overlay), overlay=overlay)

    def _keep(self, builder: SupervisedSandbox, spec: Spec, layers: list[Entry], overlay: bool, into: Volume) -> int:
        with self._engine.holding(spec.image, into, "/.patchkiln") as loader:
            self._engine.api.put_archive(loader, "/.patchkiln", BLANK_UPPER)
        copier = self._launcher.launch(spec, layers, overlay=overlay, into=into)
        with ThreadPoolExecutor(1) as thread, closing(copier):
            size = builder.export(copier)
            thread.submit(builder.remove)  # along with the copier, so that its keeper can serve the next sandbox
        return size

    def _falling_back(self, spec: Spec, attempt: Callable[[bool], T]) -> T:
        """Attempt it with an overlay, and with a plain copy if the engine cannot mount even the simplest one."""
        try:
            return attempt(self._overlay)
        except NoOverlay:
            if not self._may_fall_back or (spec.layers and self._mounts_overlay(Spec(spec.image))):
                raise
        self._overlay = False
        write_atomically(self._plain_note, "")
        return attempt(False)

    def _mounts_overlay(self, spec: Spec) -> bool:
        with suppress(NoOverlay):
            self._launch(spec, True).remove()
            return True
        return False

    def _layers(self, spec: Spec, find: Callable[[str], Entry | None], overlay: bool) -> list[Entry]:
        with engine_errors("look for a layer"):
            # From the top down, so that a layer never looks less recently used than one that needs it.
            layers = [layer for key in reversed(spec.layers) if (layer := find(_entry_name(key, overlay)))][::-1]
        if len(layers) < len(spec.layers):
            raise SandboxError("A layer that the sandbox needs has been removed, or was never built.")
        return layers

    def _pull(self, image: str) -> None:
        if image.startswith("patchkiln/"):
            raise SandboxUnavailable(f"There is no image {image}. Build Patchkiln's images with `make images`.")
        try:
            self._engine.api.pull(image)
        except APIError as error:
            raise SandboxUnavailable(
                f"There is no image {image}, and it could not be pulled: {error.explanation}"
            ) from error

    def _tend(self, idle: float) -> None:
        while not self._closed.wait(min(RENEWAL, max(idle / 2, 0.05))):
            with suppress(OSError):
                self._engine.owner.renew()
            self._pool.discard(lambda spare: time.monotonic() - spare.since > idle)
            self._launcher.scratches.expire(idle, keep=SPARE_SCRATCHES)


def _entry_name(key: str, overlay: bool) -> str:
    return digest("layer", key, overlay)
