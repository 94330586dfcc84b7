"""The Celery app, on the operator's Redis as both broker and result backend."""

from celery import Celery

from patchkiln.config.operator import OperatorConfig


def make_app(config: OperatorConfig) -> Celery:
    url = config.redis_url.replace("unix://", "redis+socket://", 1).replace("?db=", "?virtual_host=", 1)
    app = Celery("patchkiln", broker=url, backend=url, fixups=[])
    app.conf.update(
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
        worker_enable_prefetch_count_reduction=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A lost wake-up is sent again by the reaper, so the broker need not track its messages.
        broker_transport_options={"ack_emulation": False},
        result_expires=config.result_ttl,
    )
    return app
