"""Logging: JSON lines, or plain lines for a person at a terminal.

The services log through structlog. It is slow to import, so the pipeline, which `patchkiln run` shares with them,
logs through the standard library, and structlog is loaded when there is a record to write.
"""

import functools
import logging
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.typing import Processor

_EXTRA_FIELDS = ("cache", "repo", "error")  # the pipeline's; a library's may hold a task's arguments


def configure_logging(level: int = logging.INFO) -> None:
    import structlog

    structlog.configure(
        processors=[*_fields(), _renderer()],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    log_warnings()


def log_warnings() -> None:
    """Write what the pipeline and the libraries warn of."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return self._structured.format(record)

    @functools.cached_property
    def _structured(self) -> logging.Formatter:
        from structlog.stdlib import ExtraAdder, ProcessorFormatter

        return ProcessorFormatter(processor=_renderer(), foreign_pre_chain=[ExtraAdder(_EXTRA_FIELDS), *_fields()])


def _fields() -> "list[Processor]":
    from structlog import contextvars, processors

    return [
        contextvars.merge_contextvars,
        processors.add_log_level,
        processors.TimeStamper(fmt="iso"),
        # Plain tracebacks: richer ones show local variables, which may be credentials.
        processors.format_exc_info,
    ]


def _renderer() -> "Processor":
    from structlog import dev, processors

    if sys.stderr.isatty():
        return dev.ConsoleRenderer(repr_native_str=True, exception_formatter=dev.plain_traceback)
    return processors.JSONRenderer()
