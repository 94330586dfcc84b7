import pytest

from patchkiln.config.operator import load_config, local_repo
from patchkiln.errors import ConfigError


@pytest.fixture
def merged(tmp_path):
    def merge(defaults="", entry="", repository=""):
        path = tmp_path / "kiln.toml"
        path.write_text(f"[defaults]\n{defaults}\n[repos.shop]\nurl = 'shop.git'\n{entry}\n")
        return load_config(path).repo("shop").policy(repository.encode())

    return merge


def test_plain_keys_go_to_the_entry_then_the_repository_then_the_defaults(merged):
    assert merged("image='d'", "image='e'", "image='r'").image == "e"
    assert merged("image='d'", "", "image='r'").image == "r"
    assert merged("image='d'").image == "d"
    assert merged("gate='no_new_failures'", "gate='all_pass'").gate == "all_pass"
    assert merged("env={A='d',B='d',C='d'}", "env={A='e'}", "env={A='r',B='r'}").env == {"A": "e", "B": "r", "C": "d"}


def test_the_operators_check_replaces_one_of_the_same_name_whole(merged):
    repository = "checks.a={run='true',paths=['none']}\nchecks.b={run='true',retries=9}\nchecks.c.run='own'"
    checks = merged("checks.a.run='default'", "checks.b.run='entry'", repository).checks
    assert {name: check.run for name, check in checks.items()} == {"a": "default", "b": "entry", "c": "own"}
    assert (checks["a"].paths, checks["b"].retries) == ([], 0)


@pytest.mark.parametrize(
    ("defaults", "entry", "repository", "gibibytes"),
    [(None, None, None, 2), (None, None, 8, 2), (4, None, 8, 4), (4, None, 1, 1), (4, 8, None, 8), (4, 8, 6, 6)],
)
def test_a_repository_can_lower_a_limit_but_not_raise_it(merged, defaults, entry, repository, gibibytes):
    layers = [f"limits.memory='{size}GiB'" if size else "" for size in (defaults, entry, repository)]
    assert merged(*layers).limits.memory == gibibytes << 30


def test_size_limits_and_timeouts_take_the_lowest(merged):
    policy = merged(
        "max_changed_files=5\nlimits.timeout=60",
        "limits.cpus=1",
        "max_changed_files=50\nmax_changed_lines=7\n[checks]\na={run='x',timeout=99}\nb={run='x',timeout=9}\nc.run='x'",
    )
    assert (policy.max_changed_files, policy.max_changed_lines, policy.limits.cpus) == (5, 7, 1)
    assert [check.timeout for check in policy.checks.values()] == [60, 9, 60]


def test_with_no_operator_the_repository_may_raise_a_built_in_limit(tmp_path):
    assert local_repo(tmp_path, {}).policy(b"limits.memory='8GiB'").limits.memory == 8 << 30
    assert local_repo(tmp_path, {"limits": {"cpus": 1}}).policy(b"limits.cpus=4").limits.cpus == 1


def test_a_repository_cannot_drop_approval_or_the_runtime(merged):
    policy = merged("require_approval=true\nruntime='kata'", "", "require_approval=false\nruntime='runsc'")
    assert (policy.require_approval, policy.runtime) == (True, "kata")
    policy = merged("", "require_approval=false", "require_approval=true\nruntime='runsc'")
    assert (policy.require_approval, policy.runtime) == (True, "runsc")


@pytest.mark.parametrize("line", ["allow_exec=true", "allow_no_checks=true", "runtime='runc'"])
def test_some_keys_are_the_operators_alone(merged, line):
    key = line.partition("=")[0]
    assert getattr(merged("", line), key)
    with pytest.raises(ConfigError, match=f"{key}: only the operator"):
        merged("", "", line)


def test_a_policy_is_cached_and_holds_nothing_of_the_entrys_credentials(tmp_path):
    repo = local_repo(tmp_path, {"credential_helper": "hunter2"})
    policy = repo.policy(b"image='a'")
    assert repo.policy(b"image='a'") is policy
    assert "hunter2" not in policy.model_dump_json() + repr(vars(policy))
    assert policy.fingerprint == repo.policy(b"image = 'a' # same").fingerprint
    assert policy.fingerprint != policy.model_copy(update={"image": "b"}).fingerprint
