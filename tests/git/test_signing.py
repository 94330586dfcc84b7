"""Keys and signatures, compared with what `ssh-keygen` and git make of them."""

import os
import subprocess

import pytest

from patchkiln.errors import Fault
from patchkiln.git.commit import Candidate
from patchkiln.git.signing import load_signing_key
from tests.git.helpers import FILES, assert_sound, candidate
from tests.keys import make_key, signers
from tests.support import make_repo


@pytest.mark.parametrize(("kind", "options"), [("ed25519", []), ("rsa", ["-b2048"]), ("rsa", ["-b2048", "-mPEM"])])
def test_a_signature_and_a_fingerprint_are_those_of_ssh_keygen(tmp_path, kind, options):
    path, data = make_key(tmp_path / "key", *options, kind=kind), bytes(range(256))
    theirs = subprocess.check_output(["ssh-keygen", "-q", "-Y", "sign", "-n", "git", "-f", path], input=data)
    key = load_signing_key(str(path))
    assert key.sign(data) == theirs.decode()
    assert key.fingerprint == subprocess.check_output(["ssh-keygen", "-l", "-f", path], text=True).split()[1]


@pytest.mark.parametrize(
    "save", [lambda key: key.replace(b"\n", b"\r\n"), bytes.strip, lambda key: b"\xef\xbb\xbf" + key + b"\n\n"]
)
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, save):
    path = make_key(tmp_path / "key")
    (tmp_path / "saved").write_bytes(save(path.read_bytes()))
    assert load_signing_key(str(tmp_path / "saved")).sign(b"x") == load_signing_key(str(path)).sign(b"x")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "cannot be read: No such file"),
        (lambda path: path.mkdir(), "is not a file"),
        (os.mkfifo, "is not a file"),
        (lambda path: path.touch(), "is not an SSH private key"),
        (lambda path: path.write_bytes(make_key(path).read_bytes()[:200]), "is damaged"),
        (lambda path: make_key(path).with_suffix(".pub").replace(path), "is a public key"),
        (lambda path: make_key(path, "-a1", passphrase="open sesame"), "has a passphrase"),
        (lambda path: make_key(path, "-mPEM", kind="ecdsa", passphrase="open sesame"), "has a passphrase"),
        (lambda path: make_key(path, kind="ecdsa"), "signatures differ each time"),
        (lambda path: path.write_text("-----BEGIN PGP PRIVATE KEY BLOCK-----\n"), "is an OpenPGP key"),
    ],
)
def test_a_key_that_cannot_be_used_is_refused_with_the_cause(tmp_path, make, cause):
    make(tmp_path / "key")
    with pytest.raises(Fault, match=f"signing_key {tmp_path}/key .*{cause}") as raised:
        load_signing_key(str(tmp_path / "key"))
    assert raised.value.lasting


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_git_verifies_a_commit_that_was_rebuilt_without_the_key(tmp_path, open_repository, object_format):
    bare, path = make_repo(tmp_path / "shop.git", FILES, f"--object-format={object_format}"), make_key(tmp_path / "key")
    here, elsewhere = open_repository(bare), open_repository(bare, "elsewhere")
    tip = here.tip("main")
    proposal = candidate(tip, {"x": "1"}, "Caf\u00e9\n\ngpgsig in the message\n stays\n")
    commit, signed = here.write_new(proposal, load_signing_key(str(path)).sign)
    assert elsewhere.write(Candidate.from_bytes(signed.to_bytes())) == commit != here.write(proposal)
    elsewhere.land("main", tip, commit)
    assert [line[0] for line in signers(bare, path, "main")] == ["G", "N"]
    assert_sound(bare)
