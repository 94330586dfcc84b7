"""Content that a repository only points to: submodules and Git LFS."""

import base64
import hashlib
import io
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from patchkiln.errors import Fault
from patchkiln.git.transport import Source
from patchkiln.tree import REGULAR, SUBMODULE, File
from patchkiln.workspace.checkout import checked_in, checked_out, delta, write_snapshot
from patchkiln.workspace.checkout.external import allowed_url
from tests.support import git, make_repo
from tests.workspace.checkout.copies import Copy, candidate, contents

LOCAL_SUBMODULES = ("-c", "protocol.file.allow=always")
IN_LFS = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"}
needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")


class Host(SimpleHTTPRequestHandler):
    """Git's dumb protocol and the LFS batch API, behind a password."""

    def parse_request(self):
        if not super().parse_request():
            return False
        self.server.asked.append(self.path)
        if self.headers["Authorization"] == f"Basic {base64.b64encode(b'kiln:hunter2').decode()}":
            return True
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()
        return False

    def do_POST(self):
        objects = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["objects"]
        for item in objects:
            item["actions"] = {"download": {"href": f"http://{self.headers['Host']}/lfs/{item['oid']}"}}
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.git-lfs+json")
        self.end_headers()
        self.wfile.write(json.dumps({"objects": objects}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Host, directory=tmp_path)) as server:
        server.asked, server.url = [], f"http://kiln:hunter2@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def gitmodules(url, path="lib"):
    return f'[submodule "{path}"]\n\tpath = {path}\n\turl = {url}\n'.encode()


def with_submodule(folder, module, url):
    make_repo(folder, {".gitmodules": gitmodules(url)}, bare=False)
    git(folder, "update-index", "--add", "--cacheinfo", f"160000,{git(module, 'rev-parse', 'main')},lib")
    git(folder, "commit", "-qm", "Add a submodule")
    return folder


def pointer(content, store=None):
    """Also puts the content at `store(oid)`."""
    oid = hashlib.sha256(content).hexdigest()
    if store:
        store(oid).parent.mkdir(parents=True, exist_ok=True)
        store(oid).write_bytes(content)
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n".encode()


def snapshot(repository):
    write_snapshot(repository, repository.tip("main"), io.BytesIO())


def test_nested_submodules_are_as_in_a_recursive_clone(tmp_path, open_repository):
    inner = make_repo(tmp_path / "inner", {"deep.txt": "deep\n", ".gitattributes": "* eol=crlf\n"})
    middle = with_submodule(tmp_path / "middle", inner, "../inner")
    top = with_submodule(tmp_path / "top", middle, "../middle")
    repository = open_repository(top)
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    git(tmp_path, *LOCAL_SUBMODULES, "clone", "-q", "--recursive", top, "real")
    assert contents(copy.repo) == contents(tmp_path / "real")
    assert copy.sh("git status --porcelain; git -C lib/lib rev-parse HEAD") == git(inner, "rev-parse", "main")

    earlier = git(middle, "rev-parse", "main~")
    copy.advance(copy.snapshot, candidate(repository, copy.snapshot, {"lib": File(SUBMODULE, earlier.encode())}))
    assert set(contents(copy.repo / "lib")) == {".gitmodules"}
    assert copy.sh("git status --porcelain") == "M  lib"


def test_a_submodule_from_elsewhere_needs_a_local_clone(tmp_path, open_repository):
    module = make_repo(tmp_path / "module", {"file": "content"})
    top = with_submodule(tmp_path / "top", module, module)
    repository = open_repository(top)
    with pytest.raises(Fault, match="Submodule lib cannot be checked out: its URL is neither relative"):
        snapshot(repository)
    git(top, *LOCAL_SUBMODULES, "submodule", "-q", "update", "--init")
    assert (Copy(repository, repository.tip("main"), tmp_path / "copy").repo / "lib/file").read_text() == "content"


def test_a_patch_cannot_say_where_a_submodule_is(tmp_path, open_repository):
    private = make_repo(tmp_path / "private", {"secret": "secret"})
    repository = open_repository(
        with_submodule(tmp_path / "top", make_repo(tmp_path / "module", {"a": ""}), "../module")
    )
    base, link = repository.tip("main"), File(SUBMODULE, git(private, "rev-parse", "main").encode())
    for path, cause in (("lib", "does not have commit"), ("new", "until a commit on a branch names it")):
        commit = candidate(repository, base, {".gitmodules": gitmodules("../private", path), path: link})
        with pytest.raises(Fault, match=cause):
            delta(repository, base, base, commit, newer_than=0)


def test_a_remote_submodule_is_fetched_with_the_credentials(tmp_path, open_repository, server):
    module = make_repo(tmp_path / "module", {"file": "content"})
    top = with_submodule(tmp_path / "top", module, server.url.replace("kiln:hunter2@", "") + "/module")
    for served in (module, top):
        git(served, "update-server-info")
    repository = open_repository(f"{server.url}/top/.git")
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    assert (copy.repo / "lib/file").read_text() == "content"
    assert not any(b"hunter2" in file.read_bytes() for file in copy.repo.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("repository", "url", "expected"),
    [
        ("https://u:p@a.example/x/y.git", "../z.git", "https://u:p@a.example/x/z.git"),
        ("https://u:p@a.example/x/y.git", "https://A.example/z", "https://u:p@a.example/z"),
        ("https://a.example/x/y.git", "git@a.example:z.git", "git@a.example:z.git"),
        ("git@a.example:x/y.git", "../../z.git", "git@a.example:z.git"),
        ("/srv/x/y", "./z", "/srv/x/y/z"),
        ("https://u:p@a.example/y.git", "../../b.example/z", None),
        ("https://a.example/y", "https://a.example@b.example/z", None),
        ("https://a.example/y", "https://a.example:8443/z", None),
        ("https://a.example/y", "http://a.example/z", None),
        ("https://a.example/y", "/srv/z", None),
        ("https://a.example/y", "file://a.example/srv/z", None),
        ("https://a.example/y", "a.example::z", None),
        ("https://a.example/y", "-oProxyCommand@a.example:z", None),
        ("/srv/y", "/srv/z", None),
        ("/srv/y", "https://a.example/z", None),
    ],
)
def test_addresses_that_may_be_followed(repository, url, expected):
    assert allowed_url(Source(repository), url) == expected


def test_lfs_content_of_a_local_repository(tmp_path, open_repository):
    def store(oid):
        return tmp_path / "origin/lfs/objects" / oid[:2] / oid[2:4] / oid

    files = {"a.bin": pointer(b"\0large", store), "plain.bin": "never converted", "a.txt": pointer(b"not in LFS")}
    repository = open_repository(make_repo(tmp_path / "origin", IN_LFS | files))
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    assert {path: (copy.repo / path).read_bytes() for path in files} == {
        "a.bin": b"\0large",
        "plain.bin": b"never converted",
        "a.txt": files["a.txt"],
    }
    commit = candidate(repository, copy.snapshot, {"b.bin": pointer(b"new", store)})
    copy.advance(copy.snapshot, commit)
    assert copy.sh("cat b.bin; echo; touch a.bin; git status --porcelain") == "new\nA  b.bin"

    assert checked_in(repository, commit, "a.bin", checked_out(repository, commit, "a.bin")).data == files["a.bin"]
    with pytest.raises(Fault, match="new LFS content"):
        checked_in(repository, commit, "a.bin", File(REGULAR, b"rewritten"))
    with pytest.raises(Fault, match=r"c\.bin is not in the repository"):
        checked_out(repository, candidate(repository, commit, {"c.bin": pointer(b"absent")}), "c.bin")


@needs_lfs
def test_lfs_content_comes_from_the_remote_and_never_from_where_a_patch_says(tmp_path, open_repository, server):
    def store(oid):
        return tmp_path / "lfs" / oid

    origin = make_repo(tmp_path / "origin.git", IN_LFS | {"a.bin": pointer(b"first", store)})
    git(origin, "update-server-info")
    repository = open_repository(f"{server.url}/origin.git")
    copy = Copy(repository, repository.tip("main"), tmp_path / "copy")
    batch = {".lfsconfig": f"[lfs]\nurl = {server.url}/chosen\n".encode(), "b.bin": pointer(b"second", store)}
    copy.advance(copy.snapshot, candidate(repository, copy.snapshot, batch))
    assert copy.sh("cat a.bin b.bin") == "firstsecond"
    assert {path for path in server.asked if "batch" in path} == {"/origin.git/info/lfs/objects/batch"}

    with pytest.raises(Fault, match=r"lfs fetch of c\.bin") as failure:
        checked_out(repository, candidate(repository, copy.snapshot, {"c.bin": pointer(b"absent")}), "c.bin")
    assert "hunter2" not in str(failure.value)
