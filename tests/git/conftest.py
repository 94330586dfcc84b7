import pytest

from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from tests.git.helpers import FILES
from tests.support import make_repo


@pytest.fixture
def open_repository(tmp_path):
    opened = []

    def open_one(source, data="data", **options):
        source = source if isinstance(source, Source) else Source(str(source))
        opened.append(Repository(source, tmp_path / data, **options))
        return opened[-1]

    yield open_one
    for repository in opened:
        repository.close()


@pytest.fixture
def bare(tmp_path):
    return make_repo(tmp_path / "shop.git", FILES)


@pytest.fixture
def shop(bare, open_repository):
    return open_repository(bare)
