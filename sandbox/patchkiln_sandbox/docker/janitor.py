"""Removing what the dead owners of an installation left."""

import time
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError

from patchkiln_sandbox.docker.engine import INSTALLATION, KIND, OWNER, Engine
from patchkiln_sandbox.docker.store import ENTRY, Store

RENEWAL = 2.0  # seconds within which a live owner claims again after its data folder is deleted


def remove_leftovers(engine: Engine, store: Store, data_dir: Path) -> None:
    api = engine.api
    labels = f"{INSTALLATION}={engine.owner.installation}"
    containers = api.containers(all=True, filters={"label": labels})
    volumes = api.volumes(filters={"label": labels})["Volumes"] or []
    claimed = {path.name for path in data_dir.glob("owners/*")}
    spared = engine.owner.living()
    if _is_new(data_dir):  # a live owner may not have claimed again yet
        spared |= {c["Labels"].get(OWNER) for c in containers if c["State"] == "running"} - claimed

    for container in containers:
        if container["Labels"].get(OWNER) not in spared and not _inherited(container["Labels"]):
            with suppress(APIError):
                engine.remove_container(container["Id"])
    for volume in volumes:
        with suppress(APIError):
            if entry := volume["Labels"].get(ENTRY):
                store.remove_if_unrecorded(entry, volume["Name"])
            elif volume["Labels"].get(OWNER) not in spared:
                engine.remove_volume(volume["Name"])


def _inherited(labels: dict[str, str]) -> bool:
    """An image with added packages keeps its builder's labels, and passes them to a user's own containers."""
    return labels.get(KIND) == "packages" and "patchkiln.packages" in labels


def _is_new(data_dir: Path) -> bool:
    try:
        return time.time() - (data_dir / "installation").stat().st_mtime < 5 * RENEWAL
    except FileNotFoundError:
        return True
