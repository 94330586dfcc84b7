"""The operator's file, read again whenever it changes."""

import threading
from pathlib import Path

import structlog

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.errors import ConfigError

log = structlog.get_logger()


class Settings:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.Lock()
        self._stamp = self._read_stamp()
        self._config = load_config(self.path)

    def current(self) -> OperatorConfig:
        """The latest valid version, so that a mistake in the file stops no job."""
        with self._lock:
            stamp = self._read_stamp()
            if stamp != self._stamp:
                self._stamp = stamp
                try:
                    self._config = load_config(self.path)
                except ConfigError as error:
                    log.error("the operator's file is not valid, so its last version stays", error=str(error))
            return self._config

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_ctime_ns
