"""SSH keys from `ssh-keygen`, and git's own opinion of a signature."""

import subprocess

from tests.support import git

COMMITTER = "Kiln Bot <kiln@example.com>"


def make_key(path, *options, kind="ed25519", passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, *options, "-f", path], check=True)
    return path


def signers(repo, key, revisions):
    """For each commit: "G" if git finds a good signature by the key, "N" if it has none; and its committer."""
    allowed = key.with_suffix(".allowed")
    allowed.write_text(f"kiln@example.com {key.with_suffix('.pub').read_text()}")
    log = git(repo, "-c", f"gpg.ssh.allowedSignersFile={allowed}", "log", "--format=%G? %cn <%ce>", revisions)
    return log.splitlines()
