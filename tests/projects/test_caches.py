"""With each real tool, a job on warm caches finds what one without them does, and the caches do get used."""

import pytest

from tests.checked_projects import backend, project  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1800)]


@pytest.fixture
def warm(project, operator):  # noqa: F811
    """Make a project whose caches are filled, and a function that gives the log of a batch's check."""

    def make(files, run, **policy):
        checks = {"check": {"run": run}}
        shop = project(files, background=True, warm=None, checks=checks, network=operator["network"], **policy)
        shop.log = lambda batch, **options: shop.run(batch, **options).checks[0].log
        shop.log({"notes": ""})
        shop.settle()
        return shop

    return make


def edit(files, path, old, new):
    assert old in files[path]
    return {path: files[path].replace(old, new)}


TYPED = {
    "mypy.ini": "[mypy]\nfiles = shop\n",
    "shop/__init__.py": "",
    "shop/price.py": "PRICE = 111\n",
    "shop/total.py": "from shop.price import PRICE\nTOTAL: int = PRICE\ndef untyped(): ...\n",
    "shop/old.py": "import shop.later\nOLD: int = ''\n",
}


def findings(log):
    """mypy prints first what it has in its cache, and may then repeat a note that it means to give once."""
    return sorted(line for line in log.splitlines() if ": note: " not in line)


def test_mypy(warm):
    shop = warm(TYPED, "ls $MYPY_CACHE_DIR > /dev/null 2>&1 && echo warm; mypy", setup=["uv pip install mypy"])
    batches = [
        edit(TYPED, "shop/price.py", "111", "'1'"),
        {"shop/price.py": None},
        {"shop/price.py": None, "shop/price/__init__.py": "PRICE = '1'\n"},
        {"shop/price.pyi": "PRICE: str\n"},
        {"shop/later.py": ""},
        {"shop/price.py": TYPED["shop/total.py"], "shop/total.py": TYPED["shop/price.py"]},
        {"shop/__init__.py": None},
    ]
    for batch in batches:
        assert findings(shop.log(batch)) == findings("warm\n" + shop.log(batch, warm=[], check="mypy"))
    assert "no-untyped-def" in shop.log({"mypy.ini": TYPED["mypy.ini"] + "strict = true\n"})

    shop.land(batches[0])
    shop.settle()
    assert "total.py" in shop.log({"notes": ""})
    assert "total.py" not in shop.log({"shop/price.py": TYPED["shop/price.py"]})


PLUGIN = """\
import pathlib
from mypy.plugin import Plugin
class Reading(Plugin):
    def get_function_hook(self, name):
        return lambda call: call.api.named_generic_type(pathlib.Path("kind").read_text(), [])
plugin = lambda version: Reading
"""


def test_mypy_with_a_plugin_that_reads_the_project(warm):
    files = {"mypy.ini": "[mypy]\nplugins = reading.py\n", "reading.py": PLUGIN, "kind": "builtins.int"}
    files["a.py"] = "def f() -> int: return 1\nx: int = f()\n"
    shop = warm(files, "mypy a.py", setup=["uv pip install mypy"])

    assert "Incompatible types" in shop.log({"kind": "builtins.str"})


CRATES = {
    "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n'
    '[dependencies]\nmacros = { path = "macros" }\nitoa = "=1.0.11"\n',
    "build.rs": 'fn main() { println!("cargo:rerun-if-changed=build.rs");'
    ' println!("cargo:rustc-env=TAX={}", std::fs::read_to_string("src/tax.rs").unwrap()) }\n',
    "src/tax.rs": "tax-1",
    "src/lib.rs": 'mod name;\n#[test] fn shows() { println!("{} {} {}", name::NAME, env!("TAX"), macros::read!()) }\n',
    "src/name.rs": 'pub const NAME: &str = "name-1";\n',
    "data": "data-1",
    "tests/extra.rs": "#[test] fn extra() {}\n",
    "macros/Cargo.toml": '[package]\nname = "macros"\nversion = "0.1.0"\nedition = "2021"\n[lib]\nproc-macro = true\n',
    "macros/src/lib.rs": "use proc_macro::TokenStream;\n#[proc_macro] pub fn read(_: TokenStream) -> TokenStream {"
    ' format!("{:?}", std::fs::read_to_string("data").unwrap()).parse().unwrap() }\n',
}


@pytest.mark.parametrize("env", [{}, {"CARGO_TARGET_DIR": "/kiln/env/built"}])
def test_cargo(warm, env):
    fetch = "cp -R . /tmp/c && cd /tmp/c && mkdir src macros/src && touch src/lib.rs macros/src/lib.rs && cargo fetch"
    policy = {"image": "patchkiln/rust", "setup_files": ["Cargo.toml"], "setup": [fetch], "env": env}
    shop = warm(CRATES, "git status --porcelain; cargo test --offline --tests -- --nocapture", **policy)

    log = shop.log(edit(CRATES, "src/name.rs", "-1", "-2"))
    assert "name-2 tax-1 data-1" in log
    assert [word for word in ("Compiling itoa", "Compiling macros", "??") if word in log] == []
    assert "name-1 tax-2 data-1" in shop.log({"src/tax.rs": "tax-2"})
    assert "name-1 tax-1 data-2" in shop.log({"data": "data-2"})
    assert "file not found for module" in shop.log({"src/name.rs": None})
    log = shop.log({"tests/extra.rs": None})
    assert [word for word in ("Compiling itoa", "test extra", "error") if word in log] == []

    shop.land({"data": "data-3"})
    shop.settle()
    log = shop.log({"tests/extra.rs": "#[test] fn other() {}\n"})
    assert ("data-3" in log, "test other" in log, "Compiling macros" in log) == (True, True, False)


MODULE = {
    "go.mod": "module shop\n\ngo 1.21\n",
    "shop.go": 'package shop\n\nconst Name = "name-1"\n',
    "data": "data-1",
    # Go does not know what a subprocess reads.
    "shop_test.go": 'package shop\n\nimport (\n\t"os/exec"\n\t"testing"\n)\n\n'
    'func TestShows(t *testing.T) {\n\tout, _ := exec.Command("cat", "data").Output()\n\tt.Log(Name, string(out))\n}\n',
}


def test_go(warm):
    # Without GOFLAGS the tests really run on the landed commit, and Go caches their results.
    shop = warm(
        MODULE, "GOFLAGS= go test -x -v ./... 2>&1 | grep -e -p.testing -e data- -e cached", image="patchkiln/go"
    )

    assert shop.log({"data": "data-2"}).split()[1:] == ["name-1", "data-2"]
    assert shop.log(edit(MODULE, "shop.go", "-1", "-2")).split()[1:] == ["name-2", "data-1"]


SCRIPTS = {
    "tsconfig.json": '{"compilerOptions": {"incremental": true, "types": []}}',
    "price.ts": "export const price = 111;\n",
    "total.ts": "import { price } from './price';\nexport const total: number = price;\n",
}


def test_tsc(warm):
    policy = {"image": "patchkiln/base", "system_packages": ["node-typescript"]}
    shop = warm(SCRIPTS, "ls; tsc --noEmit", **policy)
    log = shop.log(edit(SCRIPTS, "price.ts", "111", "'1'"))
    assert ("tsconfig.tsbuildinfo" in log, "TS2322" in log) == (True, True)
    assert "TS2307" in shop.log({"price.ts": None})

    emitting = warm(SCRIPTS, "tsc; echo *.js", **policy)
    assert emitting.log({"notes": ""}) == "price.js total.js\n"
