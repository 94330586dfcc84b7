from tests.git.conftest import bare, open_repository, shop

__all__ = ["bare", "open_repository", "shop"]
