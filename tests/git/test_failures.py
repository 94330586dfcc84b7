"""What git prints in troubles that a server on loopback cannot make. tests/queue/test_outages.py has the others."""

import pytest

from patchkiln.errors import Fault, Unavailable
from patchkiln.git.failures import remote_failures
from patchkiln.git.process import GitFailed

HTTP = "fatal: unable to access 'https://git.example.com/shop.git/': "
SSH = "\nfatal: Could not read from remote repository.\n\nPlease make sure you have the correct access rights"


@pytest.mark.parametrize(
    ("command", "stderr", "kind"),
    [
        ("ls-remote", HTTP + "Could not resolve host: git.example.com", "outage"),
        ("ls-remote", HTTP + "Operation too slow. Less than 1 bytes/sec transferred the last 60 seconds", "outage"),
        ("ls-remote", HTTP + "The requested URL returned error: 429", "outage"),
        ("ls-remote", HTTP + "CONNECT tunnel failed, response 502", "outage"),
        ("ls-remote", f"remote: API rate limit exceeded\n{HTTP}The requested URL returned error: 403", "outage"),
        ("fetch", "error: RPC failed; curl 18 transfer closed\nfatal: early EOF", "outage"),
        ("push", "error: RPC failed; HTTP 502 curl 22\nfatal: the remote end hung up unexpectedly", "outage"),
        ("fetch", "kex_exchange_identification: read: Connection reset by peer" + SSH, "outage"),
        ("ls-remote", HTTP + "The requested URL returned error: 403", "lasting"),
        ("ls-remote", HTTP + "The requested URL returned error: 451", "lasting"),
        ("ls-remote", HTTP + "CONNECT tunnel failed, response 407", "lasting"),
        ("ls-remote", HTTP + "SSL certificate problem: certificate has expired", "lasting"),
        ("fetch", "git@git.example.com: Permission denied (publickey)." + SSH, "lasting"),
        ("fetch", "Host key verification failed." + SSH, "lasting"),
        ("fetch", "ERROR: Repository not found." + SSH, "lasting"),
        ("fetch", "remote: ERROR: The project you were looking for could not be found." + SSH, "lasting"),
        ("fetch", "Gitea: Cannot find repository: acme/shop" + SSH, "lasting"),
        ("fetch", "Gitea: Repository does not exist or you do not have access" + SSH, "lasting"),
        ("fetch", "FATAL: R any shop bot DENIED by fallthru" + SSH, "lasting"),
        ("fetch", "ssh -oBatchMode=yes: 1: ssh: not found" + SSH, "lasting"),
        ("fetch", "Unable to negotiate with 127.0.0.1 port 22: no matching host key type found." + SSH, "lasting"),
        ("fetch", "remote: ERROR: Internal API unreachable" + SSH, "outage"),
        ("ls-remote", HTTP + "Problem with the SSL CA cert (path? access rights?)", "lasting"),
        ("ls-remote", HTTP + "Maximum (20) redirects followed", "lasting"),
        ("fetch", "error: object file objects/ab/cd is empty", "attempt"),
        ("index-pack", "fatal: early EOF", "attempt"),
    ],
)
def test_a_failure_is_an_outage_a_lasting_fault_or_one_attempt(command, stderr, kind):
    with pytest.raises(Fault) as raised, remote_failures():
        raise GitFailed(command, stderr.encode())
    assert kind == (
        "outage" if isinstance(raised.value, Unavailable) else "lasting" if raised.value.lasting else "attempt"
    )
    assert stderr in str(raised.value)
