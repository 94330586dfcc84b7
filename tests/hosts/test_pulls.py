"""An image that cannot be pulled from a registry on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from patchkiln_sandbox.api import SandboxUnavailable
from tests.sandbox.support import temporary_docker

pytestmark = pytest.mark.docker

LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
ELSEWHERE = {
    "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
    "size": 1,
    "digest": f"sha256:{'1' * 64}",
    "platform": {"os": "plan9", "architecture": "mips"},
}


class Registry(BaseHTTPRequestHandler):
    """Has one image, `elsewhere`, which is for another platform."""

    def do_GET(self):
        status, body = 200, {"schemaVersion": 2, "mediaType": LIST, "manifests": [ELSEWHERE]}
        if self.path != "/v2/" and "/elsewhere/" not in self.path:
            status, body = 404, {"errors": [{"code": "MANIFEST_UNKNOWN", "message": "it was never pushed"}]}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", LIST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(data).hexdigest()}")
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "reason"),
    [("absent", "it was never pushed"), ("elsewhere", "no matching manifest|no image found in manifest list")],
)
def test_the_engines_reason_is_given_whether_or_not_the_pull_had_begun(tmp_path, name, reason):
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry, temporary_docker(tmp_path) as backend:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        with pytest.raises(SandboxUnavailable, match=f"could not be pulled: .*({reason})"):
            backend.pin(f"127.0.0.1:{registry.server_port}/{name}")
        registry.shutdown()
