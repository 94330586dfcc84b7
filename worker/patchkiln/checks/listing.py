"""Every file that a sandbox may have written. `Sandbox.changed` names a new folder, but not what is in it."""

import os
import shlex
from collections.abc import Iterable

from patchkiln.errors import Fault
from patchkiln_sandbox.api import Command, Sandbox

_LISTING = "/tmp/patchkiln-listing"
_SCRIPT_BYTES = 60_000
_LISTING_BYTES = 1 << 30
# An image need not have `find`.
_WALK = """walk() { for path; do
  if [ -d "$path" ] && [ ! -L "$path" ]; then walk "$path"/* "$path"/.[!.]* "$path"/..?*
  elif [ -e "$path" ] || [ -L "$path" ]; then printf '%s\\0' "$path"; fi
done; }
"""


def files_below(sandbox: Sandbox, paths: Iterable[str]) -> list[str]:
    """The files and links at or below these paths, all named from the sandbox's root."""
    files: list[str] = []
    batches = [""]
    for path in paths:
        if len(batches[-1]) > _SCRIPT_BYTES // 4:  # a character takes up to four bytes
            batches.append("")
        batches[-1] += f" {shlex.quote(path)}"
    for batch in filter(None, batches):
        [outcome] = sandbox.run([Command(f"{_WALK}walk{batch} > {_LISTING}", cwd=".")])
        listing = sandbox.read([_LISTING], _LISTING_BYTES).get(_LISTING)
        if not outcome.ok or listing is None:
            raise Fault(f"the files that a step wrote could not be listed: {outcome.log}")
        files += os.fsdecode(listing[1]).split("\0")[:-1]
    return files
