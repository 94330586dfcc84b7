"""From `patchkiln init`, with at most two lines changed: a good batch lands, and a bad one names the failing test."""

import re

import pytest

from tests.projects.sources import crate, debian_source, sdist

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]


def test_a_c_extension(checkout):
    markupsafe, source = checkout(sdist, "markupsafe", "3.0.2"), "src/markupsafe/_speedups.c"
    markupsafe.lands(markupsafe.appending(source, "/* Harmless. */\n"))
    markupsafe.refuses(markupsafe.replacing(source, "*outp++ = 'g';", "*outp++ = 'G';"), "test_escape.py::test_escape")
    # Its setup.py falls back on plain Python, with which the tests would pass.
    broken = markupsafe.appending(source, "int broken = ;\n")
    markupsafe.refuses(broken, "_speedups.c", "expected expression", reason="setup_failed")


def test_a_version_from_setuptools_scm(checkout):
    pluggy, source = checkout(sdist, "pluggy", "1.6.0"), "src/pluggy/_callers.py"
    pluggy.lands(pluggy.appending(source, "# Harmless.\n"))
    pluggy.refuses(pluggy.replacing(source, "reversed(hook_impls)", "hook_impls"), "testing/test_")


def test_django_with_one_test_module(checkout):
    django, source = checkout(sdist, "django", "5.2"), "django/db/models/base.py"
    assert "tests/runtests.py looks like the project's own test runner" in django.text("patchkiln.toml")
    policy = django.text("patchkiln.toml").partition("\n[checks.")[0]
    tests = '\n[checks.tests]\nrun = "python runtests.py --parallel 1 basic"\ncwd = "tests"\n'
    django.commit({"patchkiln.toml": policy + tests})
    django.lands(django.appending(source, "# Harmless.\n"))
    django.refuses(django.replacing(source, "return hash(self.pk)", "return 1 + hash(self.pk)"), "ModelTest.test_hash")


def test_a_rust_crate(checkout):
    semver, source = checkout(crate, "semver", "1.0.26"), "src/eval.rs"
    semver.lands(semver.appending(source, "// Harmless.\n"))
    semver.refuses(semver.replacing(source, "ver.major > cmp.major", "ver.major < cmp.major"), "test_greater_than")
    semver.refuses(semver.appending(source, 'const WRONG: u8 = "";\n'), "mismatched types", source)


def test_a_go_module(checkout):
    uuid = checkout(debian_source, "golang-github-google-uuid")
    uuid.lands(uuid.appending("uuid.go", "// Harmless.\n"))
    uuid.refuses(uuid.replacing("uuid.go", 'copy(buf[:], "urn:uuid:")', 'copy(buf[:], "urn:uid::")'), "TestCoding")
    uuid.refuses(uuid.appending("uuid.go", "var wrong int = missing\n"), "undefined: missing")


def test_a_node_package(checkout):
    package = checkout(debian_source, "node-utils-merge")
    # Debian's Mocha, on Debian's Node, stands in for the package's own, so that no npm registry is needed.
    policy = re.sub("(?m)^setup = .*", 'system_packages = ["mocha", "chai"]', package.text("patchkiln.toml"))
    mocha = "/usr/bin/node /usr/bin/mocha --require test/bootstrap/node test/*.test.js"
    package.commit({"patchkiln.toml": policy.replace("npm test", mocha)})
    package.lands(package.appending("index.js", "// Harmless.\n"))
    package.refuses(package.replacing("index.js", "return a;", "return b;"), "should return first argument")
