import pytest

from patchkiln.git.commit import with_trailer
from tests.support import git


@pytest.mark.parametrize(
    "message",
    [
        "Fix: the total",
        "Title\n\nA body.",
        "Title\nReviewed-by: Ann",
        "Title\n\nReviewed-by: Ann\n  and Bo",
        "Title\n\nFixes #12\nSigned-off-by: Ann",
        "Title\n\nFixes #12\nReviewed-by: Ann",
        "Title\n\nOne\ntwo\nthree\nfour\nSigned-off-by: Ann",
        "Title\n \n(cherry picked from commit 1234567)",
    ],
)
def test_our_trailer_goes_where_git_would_put_it(tmp_path, message):
    ours = with_trailer(message, "id")
    theirs = git(tmp_path, "interpret-trailers", "--trailer", "Patchkiln-Job: id", data=f"{message}\n".encode())
    assert ours == f"{theirs}\n"
