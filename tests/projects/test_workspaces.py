"""Small workspaces of our own, under the policy that `init` writes, with the real package managers and toolchains."""

import json

import pytest

from tests.cluster import toml
from tests.init.support import write
from tests.projects.npm_registry import BUN, PNPM, YARN, npm_registry

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]


@pytest.fixture
def shop(checkout, tmp_path):
    return lambda files: checkout(lambda *_: write(tmp_path / "source", files), "shop")


@pytest.fixture(scope="module")
def registry(downloads):
    with npm_registry(downloads) as url:
        yield url


def ran(result):
    return [check["name"] for check in result["checks"] if check["status"] != "skipped"]


PATCH = """\
diff --git a/index.js b/index.js
--- a/index.js
+++ b/index.js
@@ -1 +1 @@
-module.exports = 1
+module.exports = 2
"""
# What each one adds to the root's package.json, and its other files. The first batch fills the lock file.
MANAGERS = {
    "npm": ({}, {"package-lock.json": "{}"}),
    "pnpm": (
        {
            "packageManager": f"pnpm@{PNPM}",
            "pnpm": {"patchedDependencies": {"left@1.0.0": "patches/left.patch"}, "onlyBuiltDependencies": ["left"]},
        },
        {"pnpm-lock.yaml": "", "pnpm-workspace.yaml": "packages: [packages/*]\n", "patches/left.patch": PATCH},
    ),
    "yarn-1": ({}, {"yarn.lock": ""}),
    "yarn": ({"packageManager": f"yarn@{YARN}+sha512.0"}, {"yarn.lock": ""}),
    "bun": (
        {"packageManager": f"bun@{BUN}"},
        {"bun.lock": '{"lockfileVersion": 1, "workspaces": {"": {}}, "packages": {}}'},
    ),
}


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_node_workspace(shop, registry, operator, manager):
    keys, files = MANAGERS[manager]
    runner, script = ("bun:test", "bun test") if manager == "bun" else ("node:test", "node --test")
    total = 3 if manager == "pnpm" else 2

    def package(name, code, **dependencies):
        manifest = {"name": name, "version": "1.0.0", "scripts": {"test": script}, "dependencies": dependencies}
        test = f'require("{runner}").test("total", () => require("assert").equal(require("./index.js"), {total}))\n'
        own = {"package.json": json.dumps(manifest) + "\n", "index.js": f"module.exports = {code}\n", "a.test.js": test}
        return {f"packages/{name}/{path}": text for path, text in own.items()}

    project = shop(
        files
        | {
            "package.json": json.dumps({"name": "shop", "private": True, "workspaces": ["packages/*"]} | keys) + "\n",
            ".npmrc": f"registry={registry}/\n",
            ".yarnrc.yml": f"npmRegistryServer: {registry}\nunsafeHttpWhitelist: [127.0.0.1]\nenableScripts: true\n",
        }
        | package("lib", 'require("left") + require("left/built.js")', left="1.0.0")
        | package("app", 'require("lib")', lib="*" if manager in ("npm", "yarn-1") else "workspace:*")
        | package("other", total)
    )
    network = operator["network"] | {"private": [*operator["network"].get("private", ()), "127.0.0.1"]}
    project.config.write_text(toml(operator | {"network": network}))

    project.lands(project.replacing("package.json", '"shop"', '"store"'))
    assert "left" in project.text(next(iter(files)))
    assert ran(project.lands(project.appending("packages/lib/index.js", "// Harmless.\n"))) == [
        "app:tests",
        "lib:tests",
    ]
    project.refuses(
        project.replacing("packages/app/index.js", "require", "1 + require"), "app:tests", "a.test.js", "total"
    )


def test_a_pinned_node(shop):
    test = 'require("node:test").test("version", () => require("assert").match(process.version, /^v20/))\n'
    project = shop({"package.json": "{}", ".nvmrc": "lts/iron\n", "test/a.js": test})
    project.lands(project.appending("test/a.js", "// Harmless.\n"))
    project.refuses(project.replacing(".nvmrc", "lts/iron", "v22"), "version")


def test_jest_needs_no_reporter_of_its_own(shop):
    tests = 'describe("cart", () => { test("<total>", () => expect(require("./a")).toBe(1)); test.todo("tax") })\n'
    old = 'test("old", () => { throw new Error("\\0") })\n'
    manifest = '{"scripts": {"test": "jest"}}'
    project = shop({"package.json": manifest, "a.js": "module.exports = 1\n", "a.test.js": tests, "b.test.js": old})
    # Debian's Jest, on Debian's Node, stands in for the project's, so that no npm registry is needed.
    project.commit(project.replacing("package.json", "jest", "/usr/bin/node /usr/bin/jest"))
    project.configure('system_packages = ["jest"]')
    result = project.lands(project.appending("a.js", "// Harmless.\n"))
    assert (result["checks"][0]["already_failing"], "1 skipped" in result["summary"]) == (["b.test.js::old"], True)
    project.refuses(project.replacing("a.js", "1", "2"), "a.test.js::cart::<total>", "Received: 2")
    project.refuses(project.appending("b.test.js", 'require("gone")\n'), "could not be loaded", "Cannot find module")
    project.refuses(project.appending("a.test.js", 'afterAll(() => { throw new Error("left open") })\n'), "left open")


def crate(name, code, more=""):
    test = "\n#[test]\nfn total_is_one() {\n    assert_eq!(total(), 1);\n}\n"
    manifest = f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition.workspace = true\n[dependencies]\n{more}'
    return {f"crates/{name}/Cargo.toml": manifest, f"crates/{name}/src/lib.rs": code + test}


def total(value, *examples):
    docs = "".join(f"/// ```\n/// {example};\n/// ```\n" for example in examples)
    return f"{docs}pub fn total() -> u8 {{\n    {value}\n}}\n"


LOCK = """\
# This file is automatically @generated by Cargo.
# It is not intended for manual editing.
version = 3

[[package]]
name = "app"
version = "0.1.0"
dependencies = [
 "base",
]

[[package]]
name = "base"
version = "0.1.0"

[[package]]
name = "other"
version = "0.1.0"
"""
CARGO = {
    "Cargo.toml": '[workspace]\nmembers = ["crates/*"]\nresolver = "2"\npackage.edition = "2021"\n',
    "Cargo.lock": LOCK,
    "rustfmt.toml": "",
    ".config/nextest.toml": '[profile.default.junit]\npath = "junit.xml"\n',
    **crate("base", total(1, "assert!(false)", "assert!(base::total() == 1)")),
    **crate("app", total("base::total()"), 'base = { path = "../base" }\n'),
    **crate("other", "const  UGLY: u8 = 1;\n" + total("UGLY")),
}


def test_a_cargo_workspace(shop):
    project, base = shop(CARGO), "crates/base/src/lib.rs"
    project.lands(project.appending("crates/other/Cargo.toml", 'itoa = "1"\n'))
    assert "itoa" in project.text("Cargo.lock")

    result = project.lands(project.appending(base, "pub const  TAX:u8=2;\n"))
    assert ran(result) == ["app:tests", "app:doctests", "base:tests", "base:doctests"]
    assert project.text(base).endswith("pub const TAX: u8 = 2;\n")
    project.lands(project.appending("crates/other/src/lib.rs", "// Harmless.\n"))
    assert "const  UGLY" in project.text("crates/other/src/lib.rs")

    project.refuses(project.replacing(base, "pub fn total", "fn total"), "app:tests", "private")
    project.refuses(project.replacing(base, "== 1)", "== 2)"), "base:doctests", base, "total() == 2")
    asked = project.send(crate("new", total(2)))
    assert (asked["reason"], "crates/new is a new project" in asked["summary"]) == ("denied", True)


def test_a_pinned_rust(shop):
    project = shop(CARGO | {"rust-toolchain.toml": '[toolchain]\nchannel = "1.80.1"\n'})
    project.lands(project.appending("crates/other/Cargo.toml", "# Harmless.\n"))
    newer = "pub fn newer() -> bool {\n    Some(1).is_none_or(|one| one == 1)\n}\n"
    project.refuses(project.appending("crates/other/src/lib.rs", newer), "is_none_or")


def test_a_go_workspace(shop):
    def module(name, value, imports=""):
        test = 'import "testing"\n\nfunc TestTotal(t *testing.T) {\n\tif Total() != 1 {\n\t\tt.Fail()\n\t}\n}\n'
        code = f"{imports}func Total() int {{ return {value} }}\n"
        files = {"a.go": f"package {name}\n\n{code}", "a_test.go": f"package {name}\n\n{test}"}
        return {
            f"{name}/{path}": text for path, text in (files | {"go.mod": f"module shop/{name}\n\ngo 1.22\n"}).items()
        }

    files = {"go.work": "go 1.22\n\nuse (\n\t./app\n\t./base\n)\n", "Makefile": "fmt:\n\tgofmt -w .\n"}
    project = shop(files | module("base", 1) | module("app", "base.Total()", 'import "shop/base"\n\n'))
    assert ran(project.lands(project.appending("app/a.go", "\nconst  Tax=2\n"))) == ["app:vet", "app:tests"]
    assert project.text("app/a.go").endswith("\nconst Tax = 2\n")
    project.refuses(project.replacing("base/a.go", "return 1", "return 2"), "TestTotal")


def test_a_uv_workspace_beside_a_node_project(shop):
    def member(name, code, more=""):
        backend = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        test = f"from shop_{name} import TOTAL\n\n\ndef test_total():\n    assert TOTAL == 1\n"
        manifest = f'{backend}[project]\nname = "shop-{name}"\nversion = "1"\n{more}'
        files = {"pyproject.toml": manifest, f"src/shop_{name}/__init__.py": code, "tests/test_total.py": test}
        return {f"server/libs/{name}/{path}": text for path, text in files.items()}

    root = '[tool.uv]\nworkspace.members = ["libs/*"]\nsources.shop-base.workspace = true\n'
    project = shop(
        {
            "server/pyproject.toml": root,
            "web/package.json": "{}",
            "web/test/a.js": 'require("node:test")("a", () => {})\n',
        }
        | member("base", "TOTAL = 1\n")
        | member("app", "from shop_base import TOTAL\n", 'dependencies = ["shop-base", "six"]\n')
        | member("other", "TOTAL = 1\n")
    )
    base = "server/libs/base/src/shop_base/__init__.py"
    assert ran(project.lands(project.appending(base, "# Harmless.\n"))) == ["app:tests", "base:tests"]
    project.refuses(project.replacing(base, "1", "2"), "test_total")
    said = project.doctor().stdout
    assert "project app: is also checked for a change to base" in said, said
    assert ("server checks: Passed" in said, "web checks: Passed" in said) == (True, True), said
