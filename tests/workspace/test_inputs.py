"""What `prepare` made is used only while all that it read is unchanged."""

import pytest

from patchkiln.tree import EXECUTABLE, File
from patchkiln.workspace import inputs, snapshots
from tests.checked_projects import Project
from tests.support import git

FILES = {
    **dict.fromkeys(["copied", "sized", "script", "sub/by_relative", "real/by_link", "real/sized_by_link"], "1\n"),
    **dict.fromkeys(["listed/one", 'odd "é\\> name', "unread", "quiet/unread", "kept/.gitkeep"], "1\n"),
    "link": (0o120000, "real"),
}
PREPARE = """\
cp copied kept/copy && {
  cat kept/copy link/by_link 'odd "é\\> name'; (cd sub && cat by_relative); ls listed
  stat -c %s sized; ln -s $PWD/real /tmp/way; stat -c %s /tmp/way/sized_by_link
  test -e optional/deep/file && echo optional; test -x script && echo executable; true
} > made"""


@pytest.fixture(scope="module")
def traced(tmp_path_factory, backend):
    shop = Project(tmp_path_factory.mktemp("traced"), backend, FILES, prepare=[PREPARE])
    shop.made = shop.shows({"unread": "2\n"}, "cat made")
    yield shop
    shop.close()


def prepares(shop, batch):
    """Whether `prepare` runs for the batch, and what the check then finds."""
    shop.events.clear()
    verdict = shop.run(batch, "cat made")
    return "prepare" in shop.stages(), verdict.checks[0].log if verdict.passed else verdict.reason


@pytest.mark.parametrize(
    "batch",
    [
        *({path: "22\n"} for path in ("copied", "sized", "sub/by_relative", "real/by_link", "real/sized_by_link")),
        {'odd "é\\> name': "2\n"},
        {"listed/two": ""},
        {"listed/one": None},
        {"optional/deep/file": ""},
        {"script": File(EXECUTABLE, b"1\n")},
        {"link": File(0o120000, b"sub")},
        {"kept/.gitkeep": None},
    ],
    ids=lambda batch: next(iter(batch)).split()[0],
)
def test_prepare_runs_again_for_a_change_to_what_it_read(traced, batch):
    ran, made = prepares(traced, batch)

    assert ran
    assert made != traced.made


@pytest.mark.parametrize("batch", [{"unread": "3\n"}, {"listed/one": "2\n"}, {"quiet/new": ""}, {"unread": None}])
def test_it_does_not_for_any_other_change(traced, batch):
    assert prepares(traced, batch) == (False, traced.made)


@pytest.mark.extended
def test_a_prepare_that_reads_the_history_sees_new_tags_and_commits(project):
    shop = project(prepare=["git describe --tags --abbrev=0 > made; git rev-list --count HEAD >> made"])
    git(shop.path, "tag", "v1", "main")
    assert prepares(shop, {"b": ""}) == (True, "v1\n1\n")

    shop.land({"c": ""})
    git(shop.path, "tag", "v2", "main")
    built = len(shop.backend.built)
    assert prepares(shop, {"b": ""}) == (True, "v2\n2\n")
    assert len(shop.backend.built) == built


@pytest.mark.parametrize("doubt", ["no strace", "rm /tmp/trace-*", "mv sub away && cat away/f && mv away sub"])
def test_in_doubt_prepare_runs_for_every_job(project, monkeypatch, doubt):
    if doubt == "no strace":
        monkeypatch.setattr(inputs, "_STRACE", "no-such-strace")
    shop = project({"sub/f": "", "a": ""}, prepare=[f"echo made > made; {doubt}; true"])

    assert [prepares(shop, {"a": text}) for text in "12"] == [(True, "made\n")] * 2


def test_a_process_that_prepare_leaves_behind_is_not_waited_for(project):
    shop = project(prepare=["sleep 600 & echo made > made"], limits={"timeout": 60})
    shop.run({"b": ""})

    assert prepares(shop, {"c": ""}) == (False, "made\n")


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.extended
def test_what_prepare_made_is_kept_again_after_its_input_has_landed(project, monkeypatch, background):
    monkeypatch.setattr(snapshots, "SLOW_PREPARE", 0)
    shop = project({"in": "1\n"}, prepare=["cp in made"], background=background)
    shop.run({"b": ""})
    shop.land({"in": "2\n"})
    assert prepares(shop, {"b": ""}) == (True, "2\n")
    shop.settle()

    assert prepares(shop, {"c": ""}) == (False, "2\n")


@pytest.mark.extended
def test_warm_caches_do_not_outlive_a_file_that_they_were_made_from(project):
    shop = project({"old.ts": "", "notes": "", "a": ""}, warm=["cp old.ts old.js"])

    assert shop.shows({"notes": None}, "echo *.js") == "old.js\n"
    assert shop.shows({"old.ts": None}, "echo *.js") == "*.js\n"


@pytest.mark.extended
def test_a_job_that_runs_prepare_itself_keeps_only_what_a_snapshot_would(project):
    shop = project({"in": "1"}, prepare=["cp in made; touch ~/.left /tmp/left; sleep 612 & true"])
    look = "exec 2> /dev/null; ls -d ~/.left /tmp/left; grep -lx sleep /proc/*/comm; cat made"

    assert shop.shows({"in": "2"}, look) == "2"


@pytest.mark.extended
def test_of_a_module_that_was_only_examined_no_more_than_the_existence_and_the_mode_matter(project):
    script = "for f in *.py; do test -f $f -a ! -x $f && echo $f; done > made; cat read.py >> made"
    script += '; python3 -c \'import glob; glob.glob("**/*.py", recursive=True); glob.glob("seen.py/*")\''
    shop = project({"seen.py": "", "read.py": "1\n"}, prepare=[script])
    shop.run({"seen.py": "1\n"})

    assert prepares(shop, {"seen.py": "22\n"}) == (False, "read.py\nseen.py\n1\n")
    assert prepares(shop, {"seen.py": File(EXECUTABLE, b"")}) == (True, "read.py\n1\n")
    assert prepares(shop, {"read.py": "2\n"}) == (True, "read.py\nseen.py\n2\n")


@pytest.mark.extended
def test_a_version_from_the_latest_tag_lets_prepare_be_kept_until_the_next_tag(project):
    shop = project(prepare=["echo $PATCHKILN_VERSION > made"])
    assert prepares(shop, {"b": ""})[1] == "0.1.dev0\n"

    for tag in ("v1.9", "shop-1.10.0", "nightly"):
        git(shop.path, "tag", tag, "main")
    shop.run({"b": ""})
    shop.land({"c": ""})
    assert prepares(shop, {"b": ""}) == (False, "1.10.1.dev0\n")


VERSIONED = '"""A shop."""\n\n__version__ = "1.0"\n\n\ndef walk():\n    return 1\n'
# It writes what an editable install does, with the version from wherever `{source}` takes it.
INSTALL = (
    "mkdir $PATCHKILN_ENV/shop.dist-info && cd $PATCHKILN_ENV/shop.dist-info && : > direct_url.json"
    " && (cd /kiln/repo && {source}) > METADATA"
)


@pytest.mark.extended
def test_of_a_module_that_an_installer_searched_for_its_version_only_the_declarations_matter(project):
    shop = project({"shop/__init__.py": VERSIONED}, prepare=[INSTALL.format(source="grep ^__v shop/*.py")])
    shop.run({"other": ""})

    def prepares_after(old, new):
        shop.events.clear()
        log = shop.shows({"shop/__init__.py": VERSIONED.replace(old, new)}, "cat $PATCHKILN_ENV/*/METADATA")
        return "prepare" in shop.stages(), log.split('"')[1]

    assert prepares_after("return 1", "return 2\n\n\nclass Till:\n    pass") == (False, "1.0")
    assert prepares_after("1.0", "1.1") == (True, "1.1")
    assert prepares_after("A shop", "A store") == (True, "1.0")
    assert prepares_after("return 1", "return (") == (True, "1.0")


NUMBERED = '__version__ = "1.0"\n\n\ndef number():\n    return 1\n'
PRINTING = f"{NUMBERED}\n\nprint(number())\n"


@pytest.mark.parametrize(
    ("files", "source"),
    [
        pytest.param({"shop.py": PRINTING}, "python3 -c 'import shop'", id="imported"),
        pytest.param({"setup.py": PRINTING}, "python3 *.py", id="build script"),
        pytest.param({"shop.py": PRINTING, "setup.py": "exec(open('shop.py').read())"}, "python3 setup.py", id="exec"),
        pytest.param({"stamp.py": PRINTING}, "python3 stamp.py", id="named"),
        pytest.param({"stamp.py": f"#!/bin/python3\n{PRINTING}", "make": "python3 stamp.py"}, "sh make", id="script"),
        pytest.param({"bin/till.py": PRINTING}, "cp -r bin $PATCHKILN_ENV; python3 ../env/bin/*.py", id="copied"),
    ],
)
@pytest.mark.extended
def test_the_functions_of_a_module_that_an_installer_may_have_run_or_copied_matter(project, files, source):
    shop = project(files, prepare=[INSTALL.format(source=source)])
    shop.run({"other": ""})
    path, text = next(iter(files.items()))

    assert shop.shows({path: text.replace("return 1", "return 2")}, "cat $PATCHKILN_ENV/*/METADATA") == "2\n"
