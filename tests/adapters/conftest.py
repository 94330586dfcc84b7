from tests.shops import kiln, model, shop, worker

__all__ = ["kiln", "model", "shop", "worker"]
