"""A first `patchkiln.toml` for a project, as `patchkiln init` writes it."""

from patchkiln.starter.probe import find_code, import_probe
from patchkiln.starter.proposing import propose, write_policy

__all__ = ["find_code", "import_probe", "propose", "write_policy"]
