"""`patchkiln-python`, as far as it needs no registry. tests/projects/test_python.py has the rest."""

import codecs
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from patchkiln.helpers.python import interpreter, poetry
from patchkiln.helpers.python.dependencies import seed_packages
from patchkiln.helpers.python.environment import Environment
from patchkiln.helpers.python.files import ProjectError
from patchkiln.helpers.python.install import rebuild
from patchkiln.helpers.python.layout import code_in
from patchkiln.helpers.python.locks import Pin, read_pins, without_source
from patchkiln.helpers.python.manifest import Manifest
from patchkiln.helpers.python.needs import Needs, Source
from patchkiln.helpers.python.tools import find_tool
from patchkiln.init.probe import COPY, import_probe
from patchkiln.init.python import IMAGE_MINOR
from tests.checked_projects import backend, project  # noqa: F401
from tests.init.test_python import hooks, write


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ("^1.2.3", "a>=1.2.3,<2"),
        ("^0.2.3", "a>=0.2.3,<0.3"),
        ("^0.0", "a>=0.0,<0.1"),
        ("^2.0.0b1", "a>=2.0.0b1,<3"),
        ("~1.2.3", "a>=1.2.3,<1.3"),
        ("~1", "a>=1,<2"),
        ("~=1.2", "a~=1.2"),
        ("1.2.*", "a==1.2.*"),
        ("*", "a"),
        (">= 1.2 < 2, !=1.5.*", "a>=1.2,<2,!=1.5.*"),
        ("^1.2 || ^2", "a>=1.2,<3"),
        ({"version": "1", "extras": ["b"], "python": "<3.11"}, "a[b]==1 ; (python_version < '3.11')"),
        ({"git": "https://example.com/a", "tag": "v1"}, "a @ git+https://example.com/a@v1"),
        ({"path": "../a", "develop": True}, "./../a"),
    ],
)
def test_poetrys_constraints(given, line):
    assert poetry.requirements({"a": given}) == [line]


@pytest.mark.parametrize(
    ("script", "main", "is_computed"),
    [
        ("N = ['a']\nN += ['b']\nN.append('c')\nif old:\n  N.append('d')\nsetup(install_requires=N)", "a b c", False),
        ("K = {'install_requires': 'a\\nb'}\nsetup(**K)", "a b", False),
        ("def read(name): ...\nsetup(install_requires=read('requirements.txt'))", "c", False),
        ("def read(): return open('requirements.txt')\nsetup(install_requires=[*read(), 'a'])", "c a", False),
        ("setup(install_requires=[f'a=={V}'])", "", True),
        ("N = ['a']\n" + "N = N + N\n" * 60 + "setup(install_requires=N)", "", True),
        ("print 'old'", "", False),
    ],
)
def test_a_setup_script_is_read_and_not_run(tmp_path, script, main, is_computed):
    manifest = Manifest(write(tmp_path, {"setup.py": script, "requirements.txt": "c"}))
    assert (Needs(manifest).lines, manifest.is_computed) == (main.split(), is_computed)


def test_the_repositorys_own_projects_give_way_to_their_dependencies(tmp_path):
    shop = """
[project]
name = "shop"
dependencies = ["Base_Lib[fast]"]
optional-dependencies = { all = ["shop[a,all]; os_name == 'posix'"], a = ["first"] }
"""
    base = "setup(name='base-lib', install_requires=['shop', 'second'], extras_require={'fast': ['third']})"
    lines = "\ufeff-e .[all]  # why\r\n-r r.txt\r\n--editable=file:../base#egg=base\r\nfourth \\\r\n ==1\r\n"
    write(tmp_path, {"shop/pyproject.toml": shop, "shop/r.txt": lines, "base/setup.py": base})
    needs = Needs(Manifest(tmp_path / "shop"), [Source("requirement", "r.txt")])
    assert needs.names == {"first", "second", "third", "fourth"}
    assert "first ; (os_name == 'posix')" in needs.lines
    assert list(needs.projects) == [tmp_path / "shop", tmp_path / "base"]


def test_groups_include_one_another(tmp_path):
    groups = '[dependency-groups]\nA_b = ["x", {include-group = "c"}]\nc = ["y", {include-group = "a-b"}]'
    manifest = Manifest(write(tmp_path, {"pyproject.toml": groups}))
    assert Needs(manifest, [Source("group", "a.b")]).lines == ["x", "y"]
    with pytest.raises(ProjectError, match="no group named gone"):
        Needs(manifest, [Source("group", "gone")])


@pytest.mark.parametrize(
    ("preferred", "allowed", "spec"),
    [
        (13, ">=3.9", "python 3.13.*,>=3.13.0"),
        (13, ">=3.8.*,<3.12", "python 3.11.*,>=3.11.0"),
        (13, ">=3.14.1", "python 3.14.*,>=3.14.1"),
        (9, "==3.11.7", "python 3.11.*,>=3.11.7,<=3.11.7"),
    ],
)
def test_the_nearest_python_that_is_allowed(preferred, allowed, spec):
    assert interpreter.conda_spec(*interpreter.choose(preferred, [allowed, ""])) == spec


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".python-version", codecs.BOM_UTF8 + b"3.11\r\n3.12\r\n"),
        ("runtime.txt", "python-3.11.2"),
        (".tool-versions", "nodejs 20\npython 3.11.2"),
        ("mise.toml", '[tools]\npython = { version = "3.11" }'),
        ("Pipfile", '[requires]\npython_version = "3.11"'),
    ],
)
def test_files_that_name_a_python(tmp_path, name, text):
    write(tmp_path, {name: text, "shop/.python-version": "my-virtualenv"})
    assert interpreter.named_version(tmp_path / "shop") == (11, tmp_path / name)


def test_the_python_for_old_pins():
    compiled = Pin(
        "a", "1", wheels=("a-1-cp39-cp39-manylinux1.whl", "a-1-cp312-cp312-manylinux1.whl"), released="2023-11"
    )
    portable = Pin("b", "1", wheels=("b-1-cp38-cp38-manylinux1.whl", "b-1-py3-none-any.whl"), released="2020-01")
    assert [interpreter.newest_for([compiled, portable], by_date=one) for one in (False, True)] == [12, 11]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "poetry.lock",
            'package = [{name = "A", version = "1"}, {name = "b", version = "2", source = {type = "git"}}]',
        ),
        ("uv.lock", 'package = [{name = "a", version = "1", source = {registry = "r"}}, {name = "shop"}]'),
        ("Pipfile.lock", '{"default": {"a": {"version": "==1"}, "b": {"git": "url"}}}'),
    ],
)
def test_a_lock_files_pins(tmp_path, name, text):
    assert [pin.line for pin in read_pins(write(tmp_path, {name: text}) / name)] == ["a==1"]


def test_uv_is_given_a_manifest_that_needs_no_source(tmp_path):
    pyproject = """
project = { name = "shop", readme = "README.md", dynamic = ["version", "dependencies"] }
build-system = { requires = ["setuptools-scm"] }
tool.setuptools.dynamic.dependencies.file = "r.txt"
tool.uv = { required-version = "==0.1", index = [{ url = "https://example.com/é" }] }
"""
    with without_source(Manifest(write(tmp_path, {"pyproject.toml": pyproject, "uv.lock": "", "r.txt": "a"}))) as copy:
        written = tomllib.loads((copy / "pyproject.toml").read_text())
    assert written["project"] == {
        "name": "shop",
        "dynamic": ["version"],
        "dependencies": ["a"],
        "optional-dependencies": {},
    }
    assert written["tool"]["uv"] == {"package": True, "index": [{"url": "https://example.com/é"}]}


def test_which_pin_of_a_tool_counts(tmp_path):
    def found(files):
        return find_tool("ruff", Manifest(write(tmp_path, files)), []).requirement

    assert found({"pyproject.toml": 'dependency-groups.lint = ["ruff>=0.1"]'}) == "ruff>=0.1"
    assert found(hooks(("v0.2.0", "{id: ruff-check}"))) == "ruff==0.2.0"
    frozen = f"repos:\n- rev: {'a' * 40}  # frozen: v0.3.0\n  hooks: [{{id: ruff}}]"
    assert found({".pre-commit-config.yaml": frozen}) == "ruff==0.3.0"
    assert found({"ruff.toml": 'required-version = "0.4.0"'}) == "ruff==0.4.0"
    assert found({"pyproject.toml": 'dependency-groups.lint = ["ruff==0.5.0"]'}) == "ruff==0.5.0"
    assert found({"uv.lock": 'package = [{name = "ruff", version = "0.6.0"}]'}) == "ruff==0.6.0"


@pytest.mark.parametrize(
    ("paths", "modules"),
    [
        ("src/a/__init__.py src/b/__init__.py other/__init__.py", ["a", "b"]),
        ("a/__init__.py tests/__init__.py docs/conf.py release.py", ["a"]),
        ("six.py setup.py test_six.py", ["six"]),
        ("src/__init__.py src/a.py", ["src"]),
        ("lib/yaml/__init__.py release.py", ["yaml"]),
        ("src/main.rs", []),
    ],
)
def test_top_level_modules(tmp_path, paths, modules):
    assert code_in(write(tmp_path, dict.fromkeys(paths.split(), "")))[1] == modules


def test_the_probe_fails_when_an_installed_package_would_win(tmp_path):
    def errors(folder, **env):
        probe = import_probe(["shop", "unused"]).replace(COPY, f"{tmp_path}/copy")
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.run(["sh", "-c", probe], cwd=folder, env=env, capture_output=True, text=True).stderr

    write(tmp_path, {"copy/shop/__init__.py": "raise SystemExit('imported')", "installed/shop/__init__.py": ""})
    assert errors(tmp_path / "copy") == ""
    assert f"shop from {tmp_path}/installed" in errors(tmp_path / "copy", PYTHONPATH=f"{tmp_path}/installed")
    assert "from nowhere" in errors(tmp_path)


def test_an_extension_that_stops_compiling_fails_the_build_even_if_it_is_optional(tmp_path, monkeypatch):
    write(tmp_path, {"setup.py": "ext_modules = []", "fast.c": "", "fast.cpython-311-x86_64-linux-gnu.so": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHKILN_ENV", sys.prefix)
    with pytest.raises(ProjectError, match="built no extension"):
        rebuild(Environment())
    assert not list(tmp_path.glob("*.so"))


@pytest.mark.docker
@pytest.mark.extended
def test_in_the_image_an_ordinary_edit_is_not_prepared_again_and_a_new_package_is(project):  # noqa: F811
    # The project's own `packaging` must not be the one that the helper imports.
    files = {"src/shop/__init__.py": "", "src/shop/price.py": "", "packaging.py": "raise SystemExit(9)"}
    shop = project(files, setup=["patchkiln-python setup"], prepare=["patchkiln-python install"])
    look = "cd $PATCHKILN_ENV && python -c 'import sys, shop.price; print(sys.version_info.minor)' && cat mypy-targets"
    shop.shows({"src/shop/price.py": "1"}, look)
    shop.events.clear()

    assert shop.shows({"src/shop/price.py": "2", "src/shop/tax.py": ""}, look).split() == [str(IMAGE_MINOR), "src/shop"]
    assert "prepare" not in shop.stages()
    assert shop.shows({"src/till/__init__.py": ""}, look).split()[1:] == ["src/shop", "src/till"]


@pytest.mark.parametrize(("builder", "below"), [("poetry-core", 66), ("setuptools>=77", 80)])
def test_an_old_python_gets_a_pkg_resources_that_does_not_warn_unless_setuptools_builds(tmp_path, builder, below):
    write(tmp_path, {"pyproject.toml": f'[build-system]\nrequires = ["{builder}"]\n[project]\nname = "shop"\n'})
    assert f"setuptools<{below} ; python_version < '3.12'" in seed_packages(Needs(Manifest(tmp_path), []))
