from tests.shops import model

__all__ = ["model"]
