"""Keys and small JSON notes under the data folder. Any note may be deleted at any time."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import Any


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def save(path: Path, note: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    partial.write_text(json.dumps(note, default=sorted))
    partial.replace(path)


def load(path: Path) -> Any:
    """The note, or None if it is gone or a crash has cut it short."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
