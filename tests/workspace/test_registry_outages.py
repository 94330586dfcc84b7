"""Which failures to install are outages. tests/queue/test_outages.py shows what the queue does about one."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from patchkiln.errors import Fault, Unavailable
from tests.support import free_port

pytestmark = pytest.mark.docker
# Nothing listens on this port of the sandbox's own loopback.
PIP = "pip install --retries 0 --no-cache-dir --proxy '' --no-deps -r requirements.txt"
OURS, MISSPELT = "http://127.0.0.1:9", "http://localhost:9"


@pytest.mark.extended
def test_a_registry_that_does_not_answer_is_an_outage_unless_the_batch_brought_its_host(project):
    files = {"requirements.txt": f"# wheels are at {OURS}\n"}
    shop = project(files, setup_files=["requirements.txt"], setup=[f"NO_PROXY='*' no_proxy='*' {PIP}"])
    with pytest.raises(Unavailable) as outage:
        shop.run({"requirements.txt": f"{OURS}/a-1-py3-none-any.whl\n"})
    assert outage.value.service == "registry"

    with pytest.raises(Fault, match="names a new host: localhost:9") as fault:
        shop.run({"requirements.txt": f"{MISSPELT}/a-1-py3-none-any.whl\n"})
    assert not isinstance(fault.value, Unavailable)
    assert shop.run({"requirements.txt": "--no-index\nno-such-package\n"}).reason == "setup_failed"


class Overloaded(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)

    do_HEAD = do_GET


def test_an_image_is_waited_for_only_if_its_registry_is_there_and_failing(project):
    shop = project()
    with ThreadingHTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(Unavailable) as outage:
            shop.run({"b": "b\n"}, image=f"127.0.0.1:{server.server_port}/shop")
        server.shutdown()
    assert outage.value.service == "registry"

    with pytest.raises(Fault, match="no image") as missing:
        shop.run({"b": "b\n"}, image=f"127.0.0.1:{free_port()}/shop")
    assert missing.value.lasting
