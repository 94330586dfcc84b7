"""Which projects `init` finds, and what it says that it cannot do."""

import json

import pytest
from click.testing import CliRunner

from patchkiln.cli.local import init
from patchkiln.config.policy import parse_policy
from patchkiln.errors import BadRequest
from patchkiln.init import propose, write_policy
from tests.init.support import proposed, write
from tests.support import git, make_repo


def python(folder, name="", tests=True, more=""):
    name = name or folder.rpartition("/")[2]
    files = {"pyproject.toml": f'[project]\nname = "{name}"\nversion = "1"\n{more}', f"{name}/__init__.py": ""}
    return below(folder, files | ({"tests/test_it.py": "def test_it(): pass"} if tests else {}))


def node(folder, **keys):
    return below(folder, {"package.json": json.dumps({"scripts": {"test": "vitest"}} | keys), "index.js": ""})


def crate(folder, more="", code="#[test]\nfn it() {}"):
    return below(folder, {"Cargo.toml": f'[package]\nname = "{folder.split("/")[-1]}"\n{more}', "src/lib.rs": code})


def module(folder, more="", code=""):
    files = {"go.mod": f"module example.com/{folder}\n{more}", "a.go": code, "a_test.go": "func TestIt() {}"}
    return below(folder, files)


def below(folder, files):
    return {f"{folder}/{path}".removeprefix("./"): text for path, text in files.items()}


def layout(policy):
    return {name: (one.folder, one.member_of or one.image) for name, one in policy.projects.items()}


def test_projects_in_any_mix_of_languages(tmp_path):
    files = python("services/api") | node("web") | crate("engine") | module("services/gateway")
    policy = proposed(tmp_path, files | {"README.md": "", "package.json": '{"devDependencies": {"husky": "9"}}'})
    assert layout(policy) == {
        "engine": ("engine", "patchkiln/rust"),
        "api": ("services/api", "patchkiln/python"),
        "gateway": ("services/gateway", "patchkiln/go"),
        "web": ("web", "patchkiln/node"),
    }
    for one in policy.projects.values():
        assert "tests" in one.checks
        assert all(pattern.startswith(f"/{one.folder}/") for pattern in one.setup_files + one.lock_paths)


@pytest.mark.parametrize(
    "folder",
    [
        "examples/a",
        "docs",
        "tests/data/a",
        "src/testdata/a",
        "vendor/a",
        "third_party/a",
        ".github/actions/a",
        "templates/a",
        "a/{{b}}",
        "benchmarks",
        "node_modules/a",
        "a/__fixtures__/b",
    ],
)
def test_what_is_not_the_product_is_no_project(tmp_path, folder):
    policy = proposed(tmp_path, python(".", "shop") | node(folder) | python(folder, "other"))
    assert (policy.projects, policy.image) == ({}, "patchkiln/python")


def test_a_folder_of_a_package_is_no_project_for_having_requirements(tmp_path):
    files = python(".", "shop", tests=False) | {"shop/requirements.txt": "", "shop/test_a.py": "def test_a(): pass"}
    assert not proposed(tmp_path, files).projects


def test_a_project_at_the_root_leaves_out_those_inside_it(tmp_path):
    policy = proposed(tmp_path, python(".", "shop") | python("plugins/tax") | node("frontend"))
    assert list(layout(policy)) == ["root", "frontend", "tax"]
    assert "plugins/tax" in policy.projects["root"].checks["tests"].run


def test_a_root_that_holds_only_settings_and_templates_is_no_project(tmp_path):
    files = (
        {"pyproject.toml": "[tool.pytest.ini_options]", "conftest.py": ""} | python("libs/a") | python("templates/b")
    )
    assert list(proposed(tmp_path, files).projects) == ["a"]


def test_languages_that_share_a_folder(tmp_path):
    policy = proposed(tmp_path, python(".", "shop") | node("."))
    assert list(layout(policy)) == ["root-node", "root-python"]
    assert policy.projects["root-node"].checks["tests"].paths == ["*", "!*.py"]


def test_names_are_distinct_and_odd_folders_stay_text(tmp_path):
    policy = proposed(tmp_path, node("a/web") | node("b/web") | node('[c] "é".d'))
    assert sorted(policy.projects) == ["a-web", "b-web", "c-d"]
    assert policy.projects["c-d"].setup_files == ['/\\[c\\] "é".d/package.json']


WORKSPACES = {
    "uv": {"pyproject.toml": 'tool.uv.workspace.members = ["libs/*", "examples/*"]'}
    | python("libs/a")
    | python("libs/b")
    | python("examples/c"),
    "npm": {"package.json": '{"workspaces": ["./libs/*", "examples/*"], "scripts": {"test": "npm test -ws"}}'}
    | node("libs/a")
    | node("libs/b")
    | node("libs/a/test/c")
    | node("examples/c"),
    "pnpm": {
        "package.json": "{}",
        "pnpm-workspace.yaml": "packages:\n  # all\n  - 'libs/**'\n  - \"!**/test/**\"\nx: 1",
    }
    | node("libs/a")
    | node("libs/b")
    | node("libs/a/test/c"),
    "yarn": {"package.json": '{"workspaces": {"packages": ["libs/*/"]}}'} | node("libs/a") | node("libs/b"),
    "cargo": {"Cargo.toml": 'workspace.members = ["libs/a", "examples/*"]'}
    | crate("libs/a", 'dependencies = {}\n[dependencies]\nb.path = "../b"')
    | crate("libs/b")
    | crate("examples/c"),
    "go": {"go.work": "go 1.22\nuse (\n\t./libs/a // first\n)\nuse ./libs/b\n"} | module("libs/a") | module("libs/b"),
}


@pytest.mark.parametrize("kind", WORKSPACES)
@pytest.mark.parametrize("folder", [".", "code"])
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_the_members_of_a_workspace_share_its_environment(tmp_path, kind, folder, saved):
    policy = proposed(tmp_path, {path: saved(text) for path, text in below(folder, WORKSPACES[kind]).items()})
    name = "root" if folder == "." else folder
    assert {member: one.member_of for member, one in policy.projects.items()} == {name: None, "a": name, "b": name}
    assert ["tests" in one.checks for one in policy.projects.values()] == [False, True, True]


def test_an_example_in_a_cargo_workspace_is_compiled_when_it_changes(tmp_path):
    check = proposed(tmp_path, below("code", WORKSPACES["cargo"])).projects["code"].checks["examples"]
    assert (check.run, check.paths) == ("patchkiln-cargo check -pc", ["/code/examples/c/"])


def test_a_go_module_is_affected_by_a_sibling_that_it_only_imports(tmp_path):
    files = WORKSPACES["go"] | module("libs/a", code='import "example.com/libs/b/sub"')
    projects = proposed(tmp_path, files).projects
    assert (projects["a"].affected_by, projects["b"].affected_by) == (["b"], [])


@pytest.mark.parametrize(
    ("files", "manifest"),
    [
        (python("app") | {"app/requirements.txt": "-e ../lib"} | python("lib"), "pyproject.toml"),
        (node("app", dependencies={"x": "file:../lib"}) | node("lib"), "package.json"),
        (crate("app", '[dependencies]\nlib.path = "../lib"') | crate("lib"), "Cargo.toml"),
        (module("app", "replace example.com/lib => ../lib") | module("lib"), "go.mod"),
    ],
)
def test_a_dependency_by_path(tmp_path, files, manifest):
    app, lib = proposed(tmp_path, files).projects.values()
    assert (app.affected_by, lib.affected_by) == (["lib"], [])
    assert f"/lib/{manifest}" in app.setup_files


def test_in_a_subfolder_it_writes_the_roots_file_and_includes_that_folder(tmp_path):
    repo = make_repo(tmp_path / "shop", python("api") | node("examples/web"), bare=False)
    assert write_policy(repo / "examples/web")[0] == repo / "patchkiln.toml"
    assert list(parse_policy((repo / "patchkiln.toml").read_bytes()).projects) == ["api", "web"]
    assert git(repo, "status", "--porcelain") == "?? patchkiln.toml"
    with pytest.raises(BadRequest, match="exists already"):
        write_policy(repo / "api")


SUBMODULE = {".gitmodules": '[submodule "d"]\npath = data\nurl = https://other.example/d.git\n'}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (python("api", tests=False) | node("web"), "in project api, no tests were found"),
        (node("web") | {"app/package.json": "{"}, "app/package.json is not valid JSON"),
        (node("web") | {"app/Cargo.toml": "workspace.members = 1"}, "a value of the wrong kind"),
        (node("web") | {"server/pom.xml": ""}, "does not know the toolchain of server/pom.xml"),
        (node(".", dependencies={"a": "git+https://me:secret@git.example/a"}), "host: git+https://git.example/a."),
        (node(".", dependencies={"a": "me/a#main"}), "from a git host: me/a#main"),
        (node(".", scripts={"test": "playwright test"}), "needs a browser"),
        (crate("a", '[dependencies]\nb.git = "https://git.example/b\\nx = 1"'), "from a git host"),
        (crate("a") | {"rust-toolchain": "nightly-2026-01-01\n"}, "asks for the toolchain nightly-2026-01-01"),
        (node(".") | SUBMODULE, "data is not checked out"),
        (node(".") | SUBMODULE, "data is on other.example"),
    ],
)
def test_what_it_cannot_do_is_in_the_file_and_on_the_terminal(tmp_path, files, words):
    repo = make_repo(tmp_path / "shop", files, bare=False)
    git(repo, "remote", "add", "origin", "git@git.example:acme/shop.git")
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},data")
    done = CliRunner().invoke(init, [str(repo)], catch_exceptions=False)
    text = (repo / "patchkiln.toml").read_text()
    assert any(line.startswith("# TODO: ") and words in line for line in text.splitlines()), text
    assert any(line.startswith("TODO: ") and words in line for line in done.stderr.splitlines())
    assert parse_policy(text.encode())


@pytest.mark.parametrize("files", [node("."), crate("a"), module("."), *WORKSPACES.values()])
def test_a_policy_that_works_has_no_todo(tmp_path, files):
    assert "TODO" not in propose(write(tmp_path, files))
