"""A first `patchkiln.toml` for a project, as `patchkiln init` writes it."""

from patchkiln.init.probe import find_code, import_probe
from patchkiln.init.proposing import propose, write_policy

__all__ = ["find_code", "import_probe", "propose", "write_policy"]
