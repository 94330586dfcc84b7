"""What `init` proposes for Node, Rust and Go. tests/projects/ runs it."""

import json

import pytest

from patchkiln.init import propose
from tests.init.support import proposed, write

CRATE = '[package]\nname = "shop"\n[features]\ndefault = ["std"]\nstd = []\nextra = []\n'
GO = {"go.mod": "module shop", "a.go": "", "a_test.go": "func TestIt() {}"}
RUST = {"Cargo.toml": CRATE, "Cargo.lock": "", "src/lib.rs": "#[test]\nfn it() {}"}


def package(test="vitest", **keys):
    return {"package.json": json.dumps({"scripts": {"test": test}} | keys)}


@pytest.mark.parametrize(
    ("files", "start", "report"),
    [
        (package("NODE_ENV=test vitest"), "npm test -- --run", "junit"),
        (package("cross-env A='b c' jest") | {"yarn.lock": ""}, "yarn test --watchAll=false --reporters", "junit"),
        (package("c8 mocha") | {"pnpm-lock.yaml": ""}, "pnpm test --no-bail", "junit"),
        (package("bun test") | {"bun.lock": ""}, "bun run test --reporter=junit", "junit"),
        (package("") | {"bun.lock": "", "a.test.ts": "import 'bun:test'"}, "bun test --reporter=junit", "junit"),
        (package("") | {"test/a.js": ""}, "node --test-reporter", "junit"),
        (package("tsc && tape"), "npm test", None),
        (package(packageManager="pnpm@9.0.0") | {"package-lock.json": ""}, "pnpm test", "junit"),
    ],
)
def test_tests_are_run_by_the_projects_package_manager(tmp_path, files, start, report):
    check = proposed(tmp_path, files).checks["tests"]
    assert (check.run[: len(start)], check.report) == (start, report)


@pytest.mark.parametrize(
    ("files", "needed"),
    [
        (package(pnpm={"patchedDependencies": {"a@1": "fixes/a.patch"}}), "/fixes/"),
        (package() | {"pnpm-workspace.yaml": "patchedDependencies:\n  '@a/b': patches/b.patch\n"}, "/patches/"),
        (package(patchedDependencies={"a@1": "a.patch"}), "/a.patch"),
        (package(resolutions={"a": "patch:a@npm%3A1#./fixes/a.patch"}), "/fixes/"),
        (package() | {".yarnrc.yml": "", ".yarn/releases/yarn.cjs": ""}, "/.yarn/releases/"),
        (package(dependencies={"a": "file:vendor/a.tgz"}) | {"vendor/a.tgz": ""}, "/vendor/a.tgz"),
    ],
)
def test_setup_sees_what_the_package_manager_reads(tmp_path, files, needed):
    assert needed in proposed(tmp_path, files).setup_files


@pytest.mark.parametrize(
    ("files", "is_pinned"),
    [
        (package() | {".nvmrc": "20"}, True),
        (package(engines={"node": "^20 || ^22"}), True),
        (package(engines={"node": ">=18"}), False),
        (RUST | {"rust-toolchain.toml": '[toolchain]\nchannel = "1.80"'}, True),
        (RUST | {"rust-toolchain.toml": '[toolchain]\nchannel = "stable"'}, False),
    ],
)
def test_a_pinned_toolchain_is_installed(tmp_path, files, is_pinned):
    assert proposed(tmp_path, files).setup[0].endswith(" toolchain") == is_pinned


@pytest.mark.parametrize(
    ("files", "habit"),
    [
        (GO, {"Makefile": "lint:\n\ttest -z $(gofmt -l .)"}),
        (RUST, {"rustfmt.toml": ""}),
        (RUST, {".github/workflows/ci.yml": "run: cargo fmt --check"}),
        (package(devDependencies={"prettier": "3"}), {".prettierrc": "{}"}),
    ],
)
def test_a_formatter_is_proposed_only_where_it_is_used_and_the_policy_stays_short(tmp_path, files, habit):
    assert not proposed(tmp_path, files).fix
    policy = proposed(tmp_path, habit)
    assert policy.fix and policy.fix_when
    assert len(list(filter(None, propose(write(tmp_path, {})).splitlines()))) <= 16


@pytest.mark.parametrize(
    ("files", "checks"),
    [
        (
            {"src/lib.rs": '#[cfg(all(test, feature = "std"))]\nmod tests {\n#[tokio::test]\nfn a() {} }'},
            "tests doctests",
        ),
        ({"src/main.rs": "#[test]\n#[cfg(unix)]\nfn a() {}"}, "tests"),
        ({"src/lib.rs": "/// #[test]\nfn a() {}"}, "build"),
        ({"src/lib.rs": '#[cfg(test)]\n#[cfg(feature = "extra")]\nmod tests {\n#[test]\nfn a() {} }'}, "build"),
        ({"src/lib.rs": "#[cfg(windows)]\npub mod win;", "src/win/mod.rs": "#[test]\nfn a() {}"}, "build"),
        ({"src/lib.rs": "", "tests/a.rs": '#![cfg(feature = "extra")]\nuse a;\n#[test]\nfn a() {}'}, "build"),
    ],
)
def test_a_report_is_asked_only_of_a_crate_with_tests_that_will_run(tmp_path, files, checks):
    assert list(proposed(tmp_path, {"Cargo.toml": CRATE} | files).checks) == checks.split()


@pytest.mark.parametrize(
    ("command", "code", "options"),
    [
        ("cargo test --all-features", "", " --all-features"),
        ("cargo +nightly test --all-features", "", ""),
        ("cargo test --all-features", '#![cfg_attr(feature = "extra", feature(test))]\n\nuse a;\n', ""),
    ],
)
def test_all_features_are_tested_if_the_project_does_that_on_stable(tmp_path, command, code, options):
    policy = proposed(tmp_path, RUST | {"Makefile": command, "src/lib.rs": code + RUST["src/lib.rs"]})
    assert policy.checks["tests"].run == f"patchkiln-cargo nextest -j1{options}"


def test_a_harness_that_nextest_cannot_list_is_left_to_cargo(tmp_path):
    policy = proposed(tmp_path, RUST | {"Cargo.toml": CRATE + '[[test]]\nname = "ui"\nharness = false'})
    assert [(check.run, check.report) for check in policy.checks.values()] == [("patchkiln-cargo test", None)]


def test_go_tests_behind_a_build_constraint_do_not_count(tmp_path):
    assert list(proposed(tmp_path, GO | {"a_test.go": "//go:build integration\nfunc TestIt() {}"}).checks) == ["vet"]


def test_node_checks_run_side_by_side_unless_a_script_may_build_what_another_reads(tmp_path):
    assert proposed(tmp_path, package(scripts={"test": "vitest", "lint": "eslint ."})).parallel
    assert not proposed(tmp_path, package(scripts={"test": "tsc && tape", "lint": "eslint ."})).parallel


@pytest.mark.parametrize(("build", "checks"), [("vite build", ["types"]), ("tsc", ["build"])])
def test_typescript_is_checked_unless_a_script_does_that(tmp_path, build, checks):
    files = package(scripts={"build": build}, devDependencies={"typescript": "5"})
    assert list(proposed(tmp_path, files | {"tsconfig.json": "{}"}).checks) == checks
