"""Caches and deltas must never make a check see anything but the candidate."""

import os

import pytest

PYTHON = {"mod.py": "X = 'old'\n", "gone.py": "", "pkg/__init__.py": "", "pkg/sub/leaf.py": ""}


def test_python_sees_a_same_size_edit_and_deleted_modules_are_gone(project):
    shop = project(PYTHON, warm=None)
    batch = {"mod.py": "X = 'new'\n", "gone.py": None, "pkg/sub/leaf.py": None}
    look = "import importlib.util as u, mod; print(mod.X, u.find_spec('gone'), u.find_spec('pkg.sub'))"
    leftovers = "! grep -rl old __pycache__ && ! ls __pycache__ | grep gone"

    log = shop.shows(batch, f'ls pkg/__pycache__/*.pyc > /dev/null && {leftovers} && python3 -c "{look}"')
    assert log == "new None None\n"


def test_nothing_that_a_job_writes_is_seen_by_the_next(plain):
    places = "litter ~/litter /tmp/litter $PATCHKILN_ENV/litter"

    assert plain.run({"b.txt": ""}, f"touch {places}").passed
    assert plain.shows({"c.txt": ""}, f"ls b.txt {places} 2> /dev/null | wc -l") == "0\n"


def test_what_prepare_made_does_not_outlive_its_source(project):
    generate = 'for f in *.proto; do cp $f "${f%.proto}_pb2.py"; done'
    shop = project({"api.proto": "1\n", "old.proto": "2\n"}, prepare=[generate])

    assert shop.shows({"a.txt": ""}, "cat *_pb2.py") == "1\n2\n"
    assert shop.shows({"old.proto": None}, "cat *_pb2.py", build=[generate]) == "1\n"
    assert shop.shows({"api.proto": "3\n"}, "cat *_pb2.py") == "3\n2\n"

    shop.land({"old.proto": None})
    assert shop.shows({"a.txt": ""}, "cat *_pb2.py") == "1\n"
    built = len(shop.backend.built)
    assert shop.shows({"b.txt": ""}, "cat *_pb2.py") == "1\n"
    assert len(shop.backend.built) == built


def test_make_sees_a_same_size_edit(project):
    files = {"Makefile": "out: in\n\tcp in out\n", "in": "old\n"}
    shop = project(files, warm=["make"], build=["test -e out && make"])

    assert shop.shows({"in": "new\n"}, "cat out") == "new\n"


C_PROJECT = {
    "main.c": '#include <stdio.h>\n#include "value.h"\nint main(void) { printf("%d", VALUE + 1); }\n',
    "value.h": "#define VALUE 10\n",
}


@pytest.mark.parametrize(
    "batch", [{"value.h": "#define VALUE 11\n"}, {"main.c": C_PROJECT["main.c"].replace("1", "2")}]
)
@pytest.mark.extended
def test_a_patched_c_file_never_meets_the_old_library(project, batch):
    shop = project(C_PROJECT, prepare=["cc -c main.c -o program.o && cc program.o -o program"])

    assert shop.shows(batch, "./program") == "12"


@pytest.mark.slow
@pytest.mark.docker
def test_an_editable_install_imports_the_patched_copy_and_mypy_sees_a_same_size_edit(project):
    pyproject = '[project]\nname = "shop"\nversion = "1"\n'
    files = {"pyproject.toml": pyproject, "src/shop/__init__.py": "", "src/shop/price.py": "X: int = 111\n"}
    shop = project(
        files,
        network={"private": os.environ.get("PATCHKILN_TEST_PRIVATE", "").split()},  # where a package mirror is
        setup=["pip install mypy setuptools"],
        prepare=["pip install --no-deps --no-build-isolation -e ."],
        warm=["mypy src"],
        checks={
            "import": {"run": "cd /tmp && python -c 'import shop.price as p; print(p.X, p.__file__)'"},
            "types": {"run": "test -d .mypy_cache && mypy src"},
        },
    )
    imported, types = shop.run({"src/shop/price.py": "X: int = 'a'\n"}).checks

    assert imported.log == "a /kiln/repo/src/shop/price.py\n"
    assert "Incompatible types" in types.log


@pytest.mark.slow
@pytest.mark.docker
def test_cargo_sees_a_same_size_edit(project):
    files = {
        "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n',
        "src/main.rs": 'fn main() { print!("old") }\n',
    }
    shop = project(files, image="patchkiln/rust", warm=["cargo build --offline"])
    batch = {"src/main.rs": files["src/main.rs"].replace("old", "new")}

    assert shop.shows(batch, "test -e Cargo.lock && cargo run -q --offline") == "new"


@pytest.mark.extended
def test_built_in_warming_leaves_no_trace_that_a_test_could_trip_over(project):
    files = {"pkg/__init__.py": "", "pkg/warns.py": "1 is 1\n", "pkg/data/a.py": "", "examples/a.py": ""}
    shop = project(files, warm=None)
    look = "find . -name __pycache__; python3 -W error -c 'import pkg.warns' 2> /dev/null || echo warned"

    assert shop.shows({"examples/a.py": "1"}, look) == "./pkg/__pycache__\nwarned\n"
