import json

import pytest

from patchkiln.config.operator import local_repo
from patchkiln.config.policy import Policy, parse_policy
from patchkiln.config.projects import ProjectGraph, dependencies, unlisted_projects
from patchkiln.config.schema import validate
from patchkiln.errors import ConfigError
from patchkiln.tree import REGULAR, Entry

POLICY = """
image = "top"
env = { A = "top", B = "top" }
unchecked_paths = ["/docs/"]
checks.secrets.run = "scan"
[projects.core]
folder = "libs/core"
checks.tests.run = "test"
[projects.types]
folder = "libs/types"
[projects.api]
folder = "api"
image = "own"
env = { B = "own" }
setup_files = ["/constraints.txt"]
affected_by = ["core", "/proto/"]
checks.tests = { run = "test", timeout = 5000 }
checks.docs = { run = "doc", cwd = "docs" }
[projects.web]
folder = "web"
affected_by = ["api"]
setup = ["install"]
checks.lint.run = "lint"
[projects.ui]
folder = "web/ui"
member_of = "web"
checks.tests.run = "test"
[projects.app]
folder = "web/app"
member_of = "web"
checks.tests.run = "test"
"""
EVERYTHING = "core types api web ui app"


class Files(dict):
    def entry(self, path):
        return Entry(REGULAR, "") if path in self else None

    def read(self, path):
        return self[path].encode()


@pytest.fixture
def merged(tmp_path):
    return lambda text=POLICY, **entry: local_repo(tmp_path, entry).policy(text.encode())


@pytest.mark.parametrize(
    ("changed", "affected"),
    [
        ("web/app/a.js", "app web"),
        ("web/ui/a.js", "ui app web"),
        ("web/tsconfig.json", "web ui app"),
        ("api/a.py", "api web ui app"),
        ("proto/a.proto", "api web ui app"),
        ("proto", "api web ui app"),  # a submodule
        ("constraints.txt", "api web ui app"),
        ("libs/core/a.py", "core api web ui app"),
        ("docs/a.md", ""),
        ("docs/a.md web/app/a.js", "app web"),
        ("patchkiln.toml", EVERYTHING),
        ("Makefile", EVERYTHING),
        ("apiary/a.py", EVERYTHING),
        ("libs/types/a.py", EVERYTHING),  # it has no checks, and nothing depends on it
    ],
)
def test_what_a_change_affects(merged, changed, affected):
    tree = Files(
        {
            "web/package.json": '{"devDependencies": {"app": "*"}}',
            "web/ui/package.json": '{"name": "@shop/ui"}',
            "web/app/package.json": '{"name": "app", "dependencies": {"@shop/ui": "workspace:*"}}',
        }
    )
    assert ProjectGraph(merged(), tree).affected(changed.split()) == set(affected.split())


def test_a_file_that_the_paths_of_its_projects_checks_leave_out_affects_every_project(merged):
    graph = ProjectGraph(
        merged(POLICY + '[projects.root]\nfolder = "."\nchecks.lint = { run = "x", paths = ["*.py"] }'), Files()
    )
    assert graph.affected(["tool.py"]) == {"root"}
    assert graph.affected(["tool.py", "schema.sql"]) == {"root", *EVERYTHING.split()}


@pytest.mark.parametrize(
    ("links", "affected"),
    [
        ({"libs/core/shared": "../../web/app/shared"}, "core api web ui app"),
        ({"api/a.json": "../web/app/shared/a.json"}, "api web ui app"),
        ({"api/a.json": "../app/shared/a.json", "app": "web/app"}, "api web ui app"),
        ({"api/root": ".."}, "api web ui app"),
        (
            {"api/b.json": "../web/app/shared/b.json", "api/loop": "loop", "api/far": "/web", "api/out": "../.."},
            "app web",
        ),
        ({"a.json": "web/app/shared/a.json", "web/app/self": "."}, "app web"),
    ],
)
def test_a_change_affects_the_projects_that_link_to_it(merged, links, affected):
    assert ProjectGraph(merged(), Files(links), links).affected(["web/app/shared/a.json"]) == set(affected.split())


@pytest.mark.parametrize(
    ("name", "library", "user", "workspace"),
    [
        ("pyproject.toml", 'project.name = "My_Lib"', 'project.dependencies = ["my.lib[x]>=1"]', ""),
        ("pyproject.toml", 'tool.poetry.name = "lib"', 'tool.poetry.group.test.dependencies.lib.path = "../ui"', ""),
        ("pyproject.toml", 'project.name = "lib"', 'dependency-groups.dev = [{ include-group = "a" }, "lib"]', ""),
        ("package.json", '{"name": "@a/lib"}', '{"peerDependencies": {"other": "workspace:@a/lib@*"}}', "{}"),
        ("package.json", '{"name": "lib"}', '{"dependencies": {"other": "file:../ui/"}}', "{}"),
        ("package.json", "{}", '{"dependencies": {"other": "workspace:../ui"}}', "{}"),
        ("pyproject.toml", "", 'tool.uv.sources.lib = [{ path = "../ui" }]', ""),
        ("pyproject.toml", "", 'tool.poetry.dependencies = { python = "^3.11", lib.path = "../ui" }', ""),
        ("Cargo.toml", 'package.name = "lib"', "[target.'cfg(unix)'.dev-dependencies]\nx.package = 'lib'", ""),
        (
            "Cargo.toml",
            'package.name = "lib"',
            "dependencies.x.workspace = true",
            'workspace.dependencies.x = { package = "lib", path = "ui" }',
        ),
        ("go.mod", "module example.com/lib\n", "module a\nrequire (\n\texample.com/lib v0.0.0 // indirect\n)\n", ""),
        ("go.mod", "module example.com/lib\n", "module a\nrequire example.com/lib v1.0.0\n", ""),
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_dependencies_are_read_from_manifests(merged, name, library, user, workspace, saved):
    files = {f"web/ui/{name}": library, f"web/app/{name}": user, f"web/{name}": workspace}
    found = dependencies(merged(), Files({path: saved(text) for path, text in files.items()}))
    assert (found["app"], found["ui"], found["web"]) == ({"ui"}, set(), {"api"})


@pytest.mark.parametrize("text", ["", "[", "[]", '{"dependencies": 1}', '{"name": {}}', "project = 1", "target.a = 1"])
def test_a_broken_manifest_names_nothing(merged, text):
    names = ("pyproject.toml", "package.json", "Cargo.toml", "go.mod")
    assert dependencies(merged(), Files({f"web/app/{name}": text for name in names}))["app"] == set()


def test_each_environment_gets_its_own_keys_and_its_members_checks(merged):
    top, core, _, api, web = merged(limits={"timeout": 60}).by_environment()
    assert (top.project, list(top.checks)) == (None, ["secrets"])
    assert (core.image, core.folder, core.setup) == ("top", "libs/core", [])
    assert (api.image, api.env) == ("own", {"A": "top", "B": "own"})
    assert [(check.cwd, check.timeout) for check in api.checks.values()] == [("api", 60), ("docs", 60)]
    assert {name: check.cwd for name, check in web.checks.items()} == {
        "web:lint": "web",
        "ui:tests": "web/ui",
        "app:tests": "web/app",
    }


def test_a_project_cannot_escape_the_operators_keys(merged):
    entry = {"image": "forced", "runtime": "runsc", "env": {"B": "forced"}, "checks": {"api:tests": {"run": "theirs"}}}
    api = merged(**entry, services={"db": {"run": "db"}}).by_environment()[3]
    assert (api.image, api.runtime, api.env["B"], list(api.services)) == ("forced", "runsc", "forced", ["db"])
    assert api.checks["api:tests"].run == "theirs"


def test_a_merged_policy_survives_being_sent(merged):
    policy = merged()
    sent = validate(Policy, json.loads(json.dumps(policy.model_dump())), "sent")
    assert [one.fingerprint for one in sent.by_environment()] == [one.fingerprint for one in policy.by_environment()]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"core", "/proto/"', '"proto"', "projects.api: affected_by: no project is named 'proto'"),
        ('"/proto/"', '"../proto"', "can match nothing"),
        ('member_of = "web"', 'member_of = "app"', "projects.ui: member_of"),
        ('member_of = "web"', 'member_of = "web"\nsetup = []', r"setup: a member shares .* \[projects.web\]"),
        ('folder = "api"', 'folder = "../api"', "inside the repository"),
        ('folder = "api"', "", "projects.api.folder"),
        ('folder = "api"', 'folder = "api"\nruntime = "runc"', "belongs above"),
        ("checks.secrets", 'checks."api:tests"', "has the name of the top-level check"),
        (POLICY[POLICY.index("[projects") :], "", "unchecked_paths is for a policy with"),
    ],
)
def test_projects_that_do_not_fit_are_refused(old, new, message):
    with pytest.raises(ConfigError, match=message):
        parse_policy(POLICY.replace(old, new, 1).encode())


def test_a_new_manifest_beside_the_projects_is_noticed(merged):
    added = ["libs/new/go.mod", "libs/core/package.json", "api/tests/data/go.mod", "docs/package.json", "libs/b/a.py"]
    assert unlisted_projects(merged(), added) == ["libs/new"]
