"""Unpack conda-forge's Rust toolchain: unpack.py PREFIX SPEC

A full install, with its manuals and a C compiler, does not fit in a sandbox. The image's compiler does the linking.
"""

import asyncio
import os
import sys
import tempfile
import urllib.request

from conda_package_streaming.package_streaming import stream_conda_component  # type: ignore[import-not-found]
from rattler import VirtualPackage, solve  # type: ignore[import-not-found]


def main(prefix: str, spec: str) -> None:
    for record in asyncio.run(solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())):
        if record.name.normalized.startswith("rust"):  # with its standard library
            with tempfile.TemporaryDirectory() as folder:
                package, _ = urllib.request.urlretrieve(record.url, f"{folder}/{record.file_name}")
                for tar, member in stream_conda_component(package):
                    if member.name.startswith(("bin/", "lib/", "libexec/")):
                        tar.extract(member, prefix, filter="tar")


main(*sys.argv[1:])
# rattler's threads now and then crash the interpreter while it shuts down.
os._exit(0)
