import re
import tomllib
import traceback
from pathlib import Path

import pytest

from patchkiln.config.operator import OperatorConfig, RepoEntry, SetupNetwork, Webhook, load_config
from patchkiln.config.policy import Check, LimitsConfig, Service, parse_policy
from patchkiln.errors import ConfigError, UnknownRepository

MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "kiln.toml").write_text(text)
        return load_config(tmp_path / "kiln.toml")

    return load


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[checks.t]\nrun='x'\ntimout=3", "checks.t: unknown key 'timout' (did you mean 'timeout'?)"),
        (b"setup-files=[]", "unknown key 'setup-files' (did you mean 'setup_files'?)"),
        (b"url='x'", "unknown key 'url'"),
        (
            b"[checks.t]\nrun='x'\ngate='all_pass'",
            "checks.t: unknown key 'gate' (it belongs above the [table] headers)",
        ),
        (b"\nimage = python", "is not valid TOML: Invalid value (at line 2"),
        (b"\n# caf\xe9", "not UTF-8 (at line 2)"),
        ("image='a'".encode("utf-16"), "not UTF-8"),
        (b"a=" + b"[" * 5000, "not valid TOML"),
        (b"#" * (5 << 20), "larger than 4 MiB"),
        (b"checks.t='pytest'", "checks.t: should be a table"),
        (b"checks.t.run=' '", "checks.t.run: should be text that is not blank"),
        (b"checks.t={run='x',cwd='a/../..'}", "cwd: should be a folder inside"),
        (b"checks.t={run='x',cwd='/etc'}", "cwd: should be a folder inside"),
        (b"checks.t={run='x',timeout=true}", "timeout: Input should be a valid number"),
        (b"limits.timeout=inf", "limits.timeout: Input should be a finite number"),
        (b"limits.memory=512", "a bare number is in bytes"),
        (b"system_packages=['-o x']", "system_packages.0"),
        (b"protected_paths=['./secrets']", "can match nothing"),
        ("protected_paths=['db/\u00a0']".encode(), "ends with a space"),
        (b"protected_paths=['#x']", "can match nothing"),
        (b"protected_paths=['[z-a]']", "can match nothing"),
        (b"protected_paths=['db\\schema']", "separate folders with /"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_policy_is_refused_with_its_cause(data, message):
    with pytest.raises(ConfigError, match=f"^patchkiln.toml.*{re.escape(message)}"):
        parse_policy(data)


def test_a_file_saved_on_windows_reads_the_same():
    clean = b'setup = ["""\none\ntwo"""]\n[checks.t]\nrun = "x"\n'
    assert parse_policy(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")) == parse_policy(clean)


def test_paths_are_relative_to_the_file(load, tmp_path):
    config = load("data_dir='d'\n[repos]\na={url='a.git',ssh_key='k'}\nb.url='git@example.com:b.git'")
    assert config.data_dir == tmp_path / "d"
    assert (config.repo("a").url, config.repo("a").ssh_key) == (f"{tmp_path}/a.git", f"{tmp_path}/k")
    assert config.repo("b").url == "git@example.com:b.git"


def test_a_pattern_fills_in_the_url_and_an_entry_overrides_the_network(load):
    config = load(
        "network={domains=['a.example'],private=['10.0.0.0/8']}\n"
        "[repos.'acme/*']\nurl='https://example.com/{name}.git'\nnetwork.domains=['b.example']\nbranches=['agent/*']"
    )
    repo = config.repo("acme/shop")
    assert (repo.name, repo.entry, repo.url) == ("acme/shop", "acme/*", "https://example.com/shop.git")
    assert (repo.network.domains, repo.network.private) == (("b.example",), ("10.0.0.0/8",))
    assert [repo.may_land(branch) for branch in ("agent/a/b", "patchkiln/1", "main")] == [True, True, False]
    with pytest.raises(UnknownRepository):
        config.repo("acme/..")


SECRETS = """
redis_url = "redis://:hunter2@localhost"
network.upstream_proxy = "http://u:hunter2@proxy.example"
webhooks = [{ url = "https://example.com/hunter2", secret = "hunter2" }]
[repos.a]
url = "https://u:hunter2@example.com/a.git"
credential_helper = "!echo password=hunter2"
setup_secrets = { TOKEN = { env = "KILN_TOKEN" } }
"""


def test_secrets_may_come_from_the_environment_and_never_show(load, monkeypatch):
    with pytest.raises(ConfigError, match="TOKEN: the environment variable KILN_TOKEN is not set"):
        load(SECRETS)
    monkeypatch.setenv("KILN_TOKEN", "hunter2")
    config = load(SECRETS)
    assert config.repo("a").setup_secrets["TOKEN"].get_secret_value() == "hunter2"
    assert "hunter2" not in f"{config} {config!r} {config.repo('a')}"
    for old, new in [("redis://", "http://"), ("credential_helper", "helper"), ('"hunter2" }', '["hunter2"] }')]:
        with pytest.raises(ConfigError) as caught:
            load(SECRETS.replace(old, new))
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_file_and_a_pattern_without_its_placeholder_are_named(load, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(ConfigError, match=r"kiln\.toml: repos: 'a/\*' is a pattern"):
        load("repos.'a/*'.url='x.git'")


def test_the_manual_names_every_key_and_its_examples_load(load, monkeypatch):
    text = MANUAL.read_text()
    tables = (OperatorConfig, RepoEntry, SetupNetwork, Webhook, Check, Service, LimitsConfig)
    assert [key for table in tables for key in table.model_fields if not re.search(rf"`\[*{key}[`.\]]", text)] == []
    for name in re.findall(r'env = "(\w+)"', text):
        monkeypatch.setenv(name, "redis://localhost")
    policy, operator = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert load(operator).repo("shop").policy(policy.encode()).checks.keys() == tomllib.loads(policy)["checks"].keys()


def test_setup_trusts_what_the_host_trusts_unless_told_otherwise(load, tmp_path, monkeypatch):
    def trusted(text=""):
        return load(f'{text}\n[repos.shop]\nurl = "x"\nnetwork.domains = ["a.test"]').repo("shop").network.ca_file

    (tmp_path / "host.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    monkeypatch.delenv("PIP_CERT", raising=False)
    assert trusted() is None
    for variable in ("PIP_CERT", "SSL_CERT_FILE"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(tmp_path / "host.pem"))
            assert trusted() == str(tmp_path / "host.pem")
            assert trusted('network.ca_file = "own.pem"') == str(tmp_path / "own.pem")
