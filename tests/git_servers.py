"""Git remotes on loopback: smart HTTP with a password and a private CA, and sshd with a key."""

import base64
import getpass
import os
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import trustme

from patchkiln.git.transport import Source
from tests.support import free_port, until


class HttpsRemote:
    """Serves the repositories under `root`. Use it in a `with`."""

    USER = "bot"
    PASSWORD = "s3cret/p@ss w0rd"

    def __init__(self, root, handler=None):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.read_only = False
        self.moved = 0  # bytes of bodies, in both directions
        self.fails_with = None  # the status of every answer
        self.fails_pushes_with = None  # the status of the answer to a push's POST
        self.answering = threading.Event()  # while it is clear, requests hang
        self.answering.set()
        self.replies_to_lose = 0  # that many pushes take effect, and then the connection drops
        self.on_request = lambda path: None
        self.before_reply = lambda path: None  # the request has taken effect

        authority = trustme.CA()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler or SmartHttp)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        self.ca_file = str(self.root / f"ca-{self._server.server_port}.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        self._server.remote = self
        self._server.handle_error = lambda *_: None  # clients hang up on purpose

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def url(self, name, password=None):
        login = f"{self.USER}:{quote(password, safe='')}@" if password else ""
        return f"https://{login}127.0.0.1:{self._server.server_port}/{name}"

    @property
    def credential_helper(self):
        return f"!f() {{ echo username={self.USER}; echo 'password={self.PASSWORD}'; }}; f"

    def source(self, name):
        return Source(self.url(name), credential_helper=self.credential_helper, ca_file=self.ca_file)


class SmartHttp(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        remote, body = self.server.remote, self._body()
        remote.answering.wait()
        if status := remote.fails_with:
            return self._reply(status, {})
        login = base64.b64encode(f"{remote.USER}:{remote.PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}":
            return self._reply(401, {"WWW-Authenticate": 'Basic realm="git"'})
        if remote.read_only and "git-receive-pack" in self.path:
            return self._reply(403, {})
        if remote.fails_pushes_with and self.path.endswith("/git-receive-pack"):
            return self._reply(remote.fails_pushes_with, {})
        remote.on_request(self.path)
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(remote.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": remote.USER,
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        remote.moved += len(body) + len(output)
        remote.before_reply(self.path)
        if path.endswith("git-receive-pack") and b"PACK" in body and remote.replies_to_lose:
            remote.replies_to_lose -= 1
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n")  # or curl would just send it again
            self.close_connection = True
            return None
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self._reply(int(headers.pop("Status", "200")[:3]), headers, content)

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


class SshRemote:
    """An sshd that lets the current user in with one key. Use it in a `with`."""

    SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

    def __init__(self, root, variables=""):
        self.root, self.port, self._variables = Path(root), free_port(), variables
        self.root.mkdir(parents=True, exist_ok=True)
        self.ssh_key, self.known_hosts = str(self.root / "user key"), str(self.root / "known hosts")
        for key in (self.ssh_key, self.root / "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        Path(self.known_hosts).write_text(f"[127.0.0.1]:{self.port} {(self.root / 'host_key.pub').read_text()}")

    def __enter__(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # a root sshd will not start without it
        options = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": self.root / "host_key",
            "AuthorizedKeysFile": f'"{self.ssh_key}.pub"',
            "AuthenticationMethods": "publickey",
            "KexAlgorithms": "curve25519-sha256",  # the default takes a tenth of a second
            "PidFile": "none",
            "StrictModes": "no",
            "AcceptEnv": "GIT_PROTOCOL",
            "SetEnv": f"HOME={self.root} {self._variables}",  # keeps the user's shell start-up files out of it
        }
        command = [self.SSHD, "-D", "-e", "-f", os.devnull, *(f"-o{name}={value}" for name, value in options.items())]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(self._listens, timeout=10)
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    def url(self, name):
        return f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}{self.root / name}"

    def source(self, name):
        return Source(self.url(name), ssh_key=self.ssh_key, known_hosts=self.known_hosts)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
