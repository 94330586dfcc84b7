"""The Docker backend."""

import io
import platform
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from docker.errors import APIError, ImageNotFound

from patchkiln_sandbox.api import ENV, REPO, Egress, Sandbox, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.docker.engine import Engine, Volume, connect, engine_errors
from patchkiln_sandbox.docker.janitor import RENEWAL, remove_leftovers
from patchkiln_sandbox.docker.kit import BLANK_UPPER, archive
from patchkiln_sandbox.docker.launcher import Launcher, NoOverlay
from patchkiln_sandbox.docker.pool import Pool
from patchkiln_sandbox.docker.sandbox import DockerSandbox
from patchkiln_sandbox.docker.store import Entry, Store
from patchkiln_sandbox.owner import Owner, digest, write_atomically

DEFAULT_IMAGE = "patchkiln/python"
SPARE_SCRATCHES = 4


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
        self._pool = Pool(self._launch, pool_size)
        self._overlay = copy_on_write
        self._probe_record = (
            data_dir / "docker" / f"overlay-{digest(api.base_url, api.api_version, platform.release())}"
        )
        self._probe_lock = threading.Lock()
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
            if not packages:
                return image_id
            from patchkiln_sandbox.docker.packages import with_packages

            return with_packages(
                self._engine.api, image_id, packages, egress or Egress(), self._engine.labels("packages")
            )

    def open(self, spec: Spec) -> Sandbox:
        self._layers(spec, self._store.recorded)
        return self._pool.take(spec)

    def has_layer(self, key: str) -> bool:
        find = self._store.recorded if self._pool.holds(key) else self._store.get
        with engine_errors("look for a layer"):
            return find(self._entry_name(key)) is not None

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        # The build has the limits of any sandbox. Only what it leaves is copied to disk, by a second one.
        def fill(entry: Entry, new_volume: Callable[[], Volume]) -> None:
            with closing(self._pool.lend(self._launch(spec))) as builder:
                build(builder)
                with engine_errors("keep a layer"):
                    layers = self._layers(spec, self._store.recorded)
                    entry.below = {
                        self._entry_name(k): layer.volume.name for k, layer in zip(spec.layers, layers, strict=True)
                    }
                    entry.volumes[""] = new_volume()
                    entry.size = self._keep(builder, spec, layers, entry.volume)

        self._uses_overlay(spec)
        self._store.ensure(self._entry_name(key), "layer", fill)

    def drop_layer(self, key: str) -> None:
        self._pool.discard(lambda spare: key in spare.spec.layers)
        with engine_errors("remove a layer"):
            self._store.drop(self._entry_name(key))

    def retire(self, spec: Spec) -> None:
        self._pool.discard(lambda spare: spare.spec == spec)

    def sweep(self, cache_bytes: int) -> None:
        with engine_errors("remove leftovers"):
            remove_leftovers(self._engine, self._store, self._data_dir)
            self._store.trim(cache_bytes)

    def diagnose(self) -> list[tuple[str, bool, str]]:
        """What was tested, whether it is well, and the detail or how to mend it."""
        from patchkiln_sandbox.docker.diagnosis import diagnose

        return diagnose(self._engine.api, self, self._uses_overlay)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._tender.join()
        self._launcher.scratches.reuse = False
        self._pool.close()
        self._launcher.scratches.expire(0)
        self._engine.owner.close()
        self._engine.api.close()

    def _launch(self, spec: Spec) -> DockerSandbox:
        try:
            return self._launcher.launch(spec, self._layers(spec, self._store.get), overlay=self._uses_overlay(spec))
        except NoOverlay:
            self._probe_record.unlink(missing_ok=True)  # the engine has changed, so the next backend tries afresh
            raise

    def _keep(self, builder: DockerSandbox, spec: Spec, layers: list[Entry], volume: Volume) -> int:
        with self._engine.holding(spec.image, volume, "/.patchkiln") as container:
            self._engine.api.put_archive(container, "/.patchkiln", BLANK_UPPER)
        overlay = self._uses_overlay(spec)
        with closing(self._launcher.launch(replace(spec, egress=None), layers, overlay=overlay, into=volume)) as keeper:
            size = builder.export(keeper)
            keeper.write(io.BytesIO(archive((REPO, ENV))))
        return size

    def _layers(self, spec: Spec, find: Callable[[str], Entry | None]) -> list[Entry]:
        with engine_errors("look for a layer"):
            # From the top down, so that a layer never looks less recently used than one that needs it.
            layers = [layer for key in reversed(spec.layers) if (layer := find(self._entry_name(key)))][::-1]
        if len(layers) < len(spec.layers):
            raise SandboxError("A layer that the sandbox needs has been removed, or was never built.")
        return layers

    def _entry_name(self, key: str) -> str:
        return digest("layer", key, self._known_overlay())

    def _known_overlay(self) -> bool | None:
        if self._overlay is None:
            with suppress(FileNotFoundError):
                self._overlay = {"yes": True, "no": False}.get(self._probe_record.read_text())
        return self._overlay

    def _uses_overlay(self, spec: Spec) -> bool:
        """Tried once for each engine version and kernel."""
        with self._probe_lock:
            if self._known_overlay() is None:
                try:
                    self._launcher.launch(replace(spec, layers=(), egress=None), [], overlay=True).remove()
                    self._overlay = True
                except NoOverlay:
                    self._overlay = False
                write_atomically(self._probe_record, "yes" if self._overlay else "no")
            return bool(self._overlay)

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
