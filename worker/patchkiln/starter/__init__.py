"""A first `patchkiln.toml` for a project, as `patchkiln init` writes it."""

from patchkiln.starter.probe import import_probe, top_level_modules
from patchkiln.starter.proposing import propose, write_policy

__all__ = ["import_probe", "propose", "top_level_modules", "write_policy"]
