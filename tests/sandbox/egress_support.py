"""Servers and networks of our own, for the tests of the setup network."""

import random
import ssl
import subprocess
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import docker

PUBLIC = "198.51.100.0/24"  # kept for documentation: the proxy takes it for public, and no real host has it


@contextmanager
def own_address(api, within):
    """Give this machine an address in a range, as the gateway of a new Docker network."""
    for subnet in random.SystemRandom().sample(list(ip_network(within).subnets(new_prefix=30)), 8):
        pool = docker.types.IPAMPool(subnet=str(subnet), gateway=str(subnet[1]))
        try:
            network = api.create_network(
                f"patchkiln-test-{uuid.uuid4().hex}", ipam=docker.types.IPAMConfig(pool_configs=[pool])
            )
        except docker.errors.APIError:
            continue  # taken
        try:
            yield str(subnet[1])
        finally:
            api.remove_network(network["Id"])
        return
    raise AssertionError(f"no free subnet in {within}")


class Recorder(BaseHTTPRequestHandler):
    """Answers 200 to anything. As an upstream proxy it forwards nothing."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.seen.append((self.command, self.path, self.headers.get("Proxy-Authorization")))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_CONNECT = do_TRACE = answer

    def log_message(self, *args):
        pass


@contextmanager
def serve(address, handler=Recorder, pem=None):
    with ThreadingHTTPServer((address, 0), handler) as server:
        server.seen, server.at = [], f"{address}:{server.server_port}"
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def make_pem(path):
    """A self-signed certificate for localhost, and its key."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    name = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    path.write_bytes(subprocess.run(["openssl", "req", "-x509", *key, *name], capture_output=True, check=True).stdout)
    return path
