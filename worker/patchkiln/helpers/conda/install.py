"""Install from conda-forge what Debian lacks, in a sandbox or in an image's build: install.py PREFIX SPEC..."""

import asyncio
import os
import sys
import tempfile

from rattler import VirtualPackage, install, solve  # type: ignore[import-not-found]


async def main(prefix: str, *specs: str) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    # A sandbox's files count as its memory, so the downloads do not stay.
    with tempfile.TemporaryDirectory() as cache:
        await install(records, target_prefix=prefix, cache_dir=cache, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
# rattler's threads now and then crash the interpreter while it shuts down.
os._exit(0)
