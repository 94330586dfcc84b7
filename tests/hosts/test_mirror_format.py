import shutil
from contextlib import closing

from patchkiln.git.refs import Landed
from patchkiln.git.repository import Repository
from tests.git.helpers import FILES, propose, script
from tests.git_servers import HttpsRemote
from tests.support import commit_files, git, make_repo

OTHER_DEFAULTS = "-c init.defaultRefFormat=reftable -c init.defaultObjectFormat=sha256 -c init.defaultBranch=trunk"
USERS_CONFIG = "[core]\nlogAllRefUpdates = always\n[fetch]\nwriteCommitGraph = true\n"


def test_a_mirror_follows_neither_gits_defaults_nor_the_users_settings(tmp_path, monkeypatch):
    origin = make_repo(tmp_path / "shop.git", FILES)
    (tmp_path / ".gitconfig").write_text(USERS_CONFIG)
    wrapper = script(tmp_path / "bin/git", f'exec {shutil.which("git")} {OTHER_DEFAULTS} "$@"')
    with HttpsRemote(tmp_path) as server:
        monkeypatch.setenv("PATH", str(wrapper.parent), prepend=":")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
        with closing(Repository(server.source("shop.git"), tmp_path / "data")) as repository:
            commit_files(origin, {"new": "1"})
            repository.refresh()
            assert repository.land("main", *propose(repository)) == Landed()
            mirror = repository.git_dir
    assert git(mirror, "config", "core.repositoryFormatVersion") == "0"  # SHA-1, with refs in files
    assert [path for path in ("reftable", "logs", "objects/info/commit-graphs") if (mirror / path).exists()] == []
