import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from patchkiln.errors import Fault
from patchkiln.workspace.credentials import Credentials

TOKEN = "tok_0123456789abcdefghij"


def credentials(**values):
    return Credentials({name: SecretStr(value) for name, value in values.items()})


@given(st.lists(st.sampled_from(["abcabd", "abc", "ab", "d", "bdxyzw", " "])), st.lists(st.integers(1, 7), min_size=1))
def test_live_output_is_masked_wherever_it_is_cut(words, sizes):
    masker, whole = credentials(A="abcabd", B="bdxyzw"), "".join(words) + "."
    shown, held, rest = "", "", whole
    for size in [*sizes, len(whole)]:
        text, held = masker.mask_so_far(held + rest[:size])
        shown, rest = shown + text, rest[size:]

    assert shown == masker.mask(whole)
    assert "abcabd" not in shown


@pytest.mark.parametrize("spelling", ["p@ss/word", "p%40ss%2Fword", base64.b64encode(b"ci:p@ss/word").decode()])
def test_a_password_in_a_url_is_masked_in_each_spelling(spelling):
    masker = credentials(INDEX="https://ci:p%40ss%2Fword@registry.example/")

    assert masker.mask(f"sent {spelling}.") == "sent ***."


def test_the_halves_of_a_secret_at_the_cut_in_a_long_log_are_masked():
    assert credentials(A="0123456789abcdef").mask("x 01234567\n[cut]\n9abcdef y") == "x ***\n[cut]\n*** y"


@pytest.mark.parametrize("name", ["INDEX_USERNAME", "NEXUS_USER", "index_user_name", "PGUSER"])
@pytest.mark.parametrize("value", ["deploy", "__token__", "ci", "release-engineering-bot@example.com"])
def test_a_user_name_is_passed_on_but_is_not_a_secret(name, value):
    masker = credentials(**{name: value})

    assert (masker.env, masker.found_in(f"def {value}():".encode())) == ({name: value}, [])


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("NEXUS_USER_TOKEN", "hunter2", "hunter2"),
        ("USER_PASSWORD", "hunter2", "hunter2"),
        ("PASSWORD_OF_CI_USER", "hunter2", "hunter2"),
        ("SUPERUSER_KEY", "hunter2", "hunter2"),
        ("CURL_USER", "ci:hunter2", "ci:hunter2"),
        ("INDEX_USERNAME", TOKEN, TOKEN),
        ("INDEX", f"https://{TOKEN}:x-oauth-basic@registry.example/", TOKEN),
        ("INDEX", f"https://{TOKEN}:@registry.example/", TOKEN),
        ("INDEX", "https://hunter2@registry.example/", "hunter2"),
    ],
)
def test_a_secret_beside_or_in_the_place_of_a_user_name_is_masked(name, value, secret):
    masker = credentials(**{name: value})

    assert (masker.mask(f"sent {secret}."), masker.found_in(secret.encode())) == ("sent ***.", [secret.encode()])


@pytest.mark.parametrize("user", ["ci", "bot", "kiln"])
def test_a_password_is_masked_in_a_basic_login_whose_user_is_in_another_variable(user):
    masker = credentials(INDEX_USERNAME=user, INDEX_PASSWORD=TOKEN)
    before, mask, after = masker.mask(base64.b64encode(f"{user}:{TOKEN}".encode()).decode()).partition("***")

    assert (mask, len(before) <= len(user) + 3, len(after.rstrip("=")) <= 1) == ("***", True, True)


@pytest.mark.docker
@pytest.mark.parametrize("pack", ["gzip state", "python -m zipfile -c state.zip other state; rm state"])
@pytest.mark.extended
def test_a_secret_in_a_compressed_file_keeps_the_environment_from_being_used(project, pack):
    # The secret lies across the end of the first piece that is unpacked.
    write = "cd $PATCHKILN_ENV; touch other; (head -c 262140 /dev/zero; echo %s) > state"
    pack += r"; printf '\37\213damaged' > a.gz"
    shop = project(setup_secrets={"TOKEN": TOKEN})

    assert shop.run({"b": ""}, setup=[f"{write % 'harmless'}; {pack}"]).passed
    with pytest.raises(Fault, match=r"state\.(gz|zip) holds one of the setup_secrets in compressed form"):
        shop.run({"b": ""}, setup=[f"{write % '$TOKEN'}; {pack}"])
