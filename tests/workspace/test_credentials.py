import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from patchkiln.workspace.credentials import Credentials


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


def test_a_user_name_is_passed_on_but_is_not_a_secret():
    masker = credentials(INDEX_USERNAME="deploy")

    assert (masker.env, masker.found_in(b"def deploy():")) == ({"INDEX_USERNAME": "deploy"}, [])
