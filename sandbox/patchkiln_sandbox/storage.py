"""Keys, and small files under the data folder. Any of those files may be deleted at any time."""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any


def digest(*parts: object) -> str:
    """A short name for any key, safe in a path or a label."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    draft.write_text(text)
    draft.replace(path)


def save(path: Path, note: object) -> None:
    write_atomically(path, json.dumps(note, default=sorted))


def load(path: Path) -> Any:
    """What `save` wrote, or None if it is gone or a crash has cut it short."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
