"""From a wheel to a committed job, in a new root file system whose engine has no images.

It needs root, mmdebstrap and dockerd, and fetches packages. PATCHKILN_TEST_CONFIG may name an operator's file, for its
[network].
"""

import base64
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import docker
import pytest

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln_sandbox.docker.images import host_arguments, host_files
from tests.cluster import toml
from tests.docs.pages import ROOT, shell
from tests.support import GIT_ENV, free_port, until

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]

PROJECT = {
    "requirements.txt": "six\n",
    "shop.py": "import six\n\n\ndef name():\n    return six.ensure_str(b'shop')\n",
    "test_shop.py": "import shop\n\n\ndef test_name():\n    assert shop.name() == 'shop'\n",
}
HARMLESS = {"type": "replace", "path": "shop.py", "old": "ensure_str", "new": "ensure_text"}
HARMFUL = {"type": "replace", "path": "shop.py", "old": "b'shop'", "new": "b'stall'"}

# Both run in a mount namespace of their own, so their mounts end with them.
ENTER = 'mount --bind "$0" "$0"; mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"; exec chroot "$0" "$@"'
ENGINE = 'mkdir -p /run/containerd; mount -t tmpfs tmpfs /run/containerd; exec dockerd "$@"'  # with its own containerd


class Machine:
    """Debian with Python and git. It has no docker command and no make."""

    def __init__(self, folder):
        self.root, self.engine_data = folder / "root", folder / "data"
        packages = "--include=ca-certificates,git,mmdebstrap,python3-venv"
        shell(f"mmdebstrap --variant=apt --dpkgopt=force-unsafe-io {packages} trixie root", folder)

    def put(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def sh(self, script, status=0, **env):
        env |= host_arguments() | GIT_ENV | {"HOME": "/root", "PATH": "/opt/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        command = ["unshare", "--mount", "sh", "-ec", ENTER, self.root, "sh", "-ec", f". /host/env; {script}"]
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done


def start_engine(machine, folder, stack):
    """It leaves the firewall alone and has its own bridge. With no bridge at all, it would delete the host's."""
    bridge, socket, log = f"kiln{secrets.token_hex(4)}", machine.root / "run/docker.sock", folder / "engine.log"
    shell(f"ip link add {bridge} type bridge")
    stack.callback(shell, f"ip link delete {bridge}")
    settings = {
        "hosts": [f"unix://{socket}"],
        "data-root": str(machine.engine_data),
        "exec-root": str(folder / "run"),
        "pidfile": str(folder / "pid"),
        "storage-driver": docker.from_env().info()["Driver"],
        "bridge": bridge,
        **dict.fromkeys(("iptables", "ip6tables", "ip-masq", "ip-forward"), False),
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    command = ["unshare", "--mount", "sh", "-ec", ENGINE, "sh", "--config-file", folder / "daemon.json"]
    process = stack.enter_context(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
    stack.callback(process.terminate)

    def answers():
        assert process.poll() is None, log.read_text()
        with suppress(docker.errors.DockerException):
            return docker.APIClient(f"unix://{socket}", version="auto")

    return stack.enter_context(closing(until(answers, 120)))


@pytest.fixture
def machine():
    if os.geteuid() or not all(map(shutil.which, ("dockerd", "ip", "mmdebstrap"))):
        pytest.skip("a new machine needs root, dockerd, ip and mmdebstrap")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for the engine's sockets
        machine = Machine(folder)
        assert start_engine(machine, folder, stack).images(all=True) == []
        yield machine


@pytest.fixture
def index():
    """A package index that holds nothing, and notes each login."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.logins.add(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.logins = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_wheel_alone_goes_from_pip_install_to_a_committed_job(machine, index, tmp_path):
    shell(f"{shlex.quote(sys.executable)} -m build --outdir . {shlex.quote(str(ROOT))}", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    config = os.environ.get("PATCHKILN_TEST_CONFIG")
    network = (load_config(Path(config)) if config else OperatorConfig()).network
    # This engine's bridge leads nowhere. A loopback address in `private` puts the proxy on the host's network.
    settings = network.model_dump(mode="json", exclude_none=True)
    settings |= {"ca_file": "/host/ca.pem", "private": [*network.private, "127.0.0.2"]}
    machine.put(host_files() | {wheel.name: wheel.read_bytes(), "kiln.toml": toml({"network": settings})})
    machine.put({f"shop/{name}": text for name, text in PROJECT.items()})
    machine.put({"harmless.json": json.dumps([HARMLESS]), "harmful.json": json.dumps([HARMFUL])})

    machine.sh(f"python3 -m venv /opt/venv; pip install /{wheel.name}")
    machine.sh("cd shop; git init -qb main; git add .; git commit -qm Start")
    machine.sh("cd shop; patchkiln init; git add .; git commit -qm 'Add a policy'")

    password = secrets.token_hex(16)
    env = {
        "PATCHKILN_DEBIAN_IMAGE": f"127.0.0.1:{free_port()}/debian",  # as if no container registry answered
        "INDEX": f"http://user:{password}@127.0.0.1:{index.server_port}/simple",
    }
    run = "PIP_EXTRA_INDEX_URL=$INDEX patchkiln run shop {} --branch main --config kiln.toml --json"
    first = machine.sh(run.format("harmless.json"), **env)
    result, progress = json.loads(first.stdout), first.stderr.splitlines()
    print(first.stderr, result["summary"])
    assert (result["status"], result["sandbox"]) == ("committed", "docker")
    assert machine.sh("git -C shop rev-parse main").stdout.strip() == result["commit"]
    built = [line.removeprefix("Built patchkiln/") for line in progress if line.startswith("Built")]
    assert built == ["base", "python", "proxy"]
    assert len(progress) < 30

    second = machine.sh(run.format("harmful.json"), status=1, **env)
    assert (json.loads(second.stdout)["reason"], second.stderr) == ("checks_failed", "")
    assert "test_name" in json.loads(second.stdout)["summary"]
    assert "Building" not in machine.sh("patchkiln images build", **env).stderr

    # The build used the password, and no file of the engine's or of Patchkiln's has it.
    assert index.logins == {f"user:{password}"}
    search = ["grep", "-rlF", "--devices=skip", password, machine.engine_data, machine.root / "root"]
    found = subprocess.run(search, capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (1, ""), found.stderr
