"""Logging to standard error: JSON lines, or plain lines for a person at a terminal."""

import logging
import sys

import structlog
from structlog import contextvars, dev, processors
from structlog.typing import Processor


def configure_logging(level: int = logging.INFO) -> None:
    """Every command that may log calls this first, since structlog's default is to print to standard output."""
    fields: list[Processor] = [
        contextvars.merge_contextvars,
        processors.add_log_level,
        processors.TimeStamper(fmt="iso"),
        # Plain tracebacks: richer ones show local variables, which may be credentials.
        processors.format_exc_info,
    ]
    renderer: Processor = processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = dev.ConsoleRenderer(repr_native_str=True, exception_formatter=dev.plain_traceback)
    structlog.configure(
        processors=[*fields, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )

    # Libraries use the standard `logging`. Their warnings go to the same place, in the same form. Their `extra`
    # fields are left out, because Celery puts a task's arguments there.
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=fields))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)

    # The sandbox logs the progress of an image's build. A service has that in its log, and a command shows it as text.
    progress, as_text = logging.getLogger("patchkiln_sandbox"), logging.StreamHandler()
    as_text.setFormatter(logging.Formatter("\r\x1b[K%(message)s" if sys.stderr.isatty() else "%(message)s"))
    progress.setLevel(logging.INFO)
    progress.handlers, progress.propagate = [handler if level <= logging.INFO else as_text], False
