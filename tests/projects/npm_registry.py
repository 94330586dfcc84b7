"""An npm registry on loopback. It has one small package of our own, and the package managers that conda-forge has."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PNPM, YARN_1, YARN, BUN = "10.13.1", "1.22.22", "4.9.1", "1.3.11"


def _from_conda(downloads, spec, folder):
    prefix = downloads / f"conda-{spec}"
    if not prefix.exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "--no-deps", spec], check=True
        )
    top = prefix / folder
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def _package(downloads, name):
    """Its manifest and its files."""
    if name == "left":
        script = "node -e \"require('fs').writeFileSync('built.js', 'module.exports = 1')\""
        manifest = {"version": "1.0.0", "scripts": {"postinstall": script}}
        return manifest, {"index.js": b"module.exports = 1\n"}
    if name == "pnpm":
        files = _from_conda(downloads, f"pnpm={PNPM}", "lib/node_modules/pnpm")
        return {"version": PNPM, "bin": {"pnpm": "bin/pnpm.cjs"}}, files
    if name == "yarn":
        return {"version": YARN_1, "bin": {"yarn": "bin/yarn.js"}}, _from_conda(downloads, f"yarn={YARN_1}", ".")
    if name == "@yarnpkg/cli-dist":
        return {"version": YARN, "bin": {"yarn": "yarn.js"}}, _from_conda(downloads, f"yarn={YARN}", "bin")
    if name == "bun":  # like the real package, it gets its program from an install script
        scripts = {"postinstall": f'patchkiln-conda "$PWD/real" bun={BUN}'}
        program = b'#!/bin/sh\nexec "$(dirname "$(realpath "$0")")/real/bin/bun" "$@"\n'
        return {"version": BUN, "bin": {"bun": "bun.sh"}, "scripts": scripts}, {"bun.sh": program}
    return None


def _tarball(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz", compresslevel=1) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


@contextmanager
def npm_registry(downloads):
    """Yields its address."""
    served = {}

    def publish(name):
        if name not in served and (package := _package(downloads, name)):
            manifest = package[0] | {"name": name}
            tarball = _tarball(package[1] | {"package.json": json.dumps(manifest).encode()})
            path = f"{name}/-/{name.split('/')[-1]}-{manifest['version']}.tgz"
            integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
            dist = {"tarball": f"{url}/{path}", "integrity": integrity, "shasum": hashlib.sha1(tarball).hexdigest()}
            release = manifest | {"dist": dist, "hasInstallScript": "scripts" in manifest}
            versions = {"versions": {manifest["version"]: release}, "dist-tags": {"latest": manifest["version"]}}
            served.update({path: tarball, name: json.dumps({"name": name, **versions}).encode()})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(self.path).lstrip("/")
            publish(path.partition("/-/")[0])
            body = served.get(path, b"{}")
            self.send_response(200 if path in served else 404)
            self.send_header("Content-Type", "application/octet-stream" if "/-/" in path else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield url
        server.shutdown()
