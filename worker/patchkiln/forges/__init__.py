"""Pull requests and commit statuses. `forge.py` is the interface, and each vendor has a module that implements it.

Nothing is imported until a repository has a forge, so other jobs do not pay for an HTTP client.
"""

from typing import TYPE_CHECKING

from patchkiln.config.operator import RepoConfig
from patchkiln.errors import ConfigError

if TYPE_CHECKING:
    from patchkiln.forges.forge import Forge
    from patchkiln.forges.throttle import Throttle


def connect(config: RepoConfig, throttle: "Throttle | None" = None) -> "Forge | None":
    """The repository's forge, if it has one. This sends no request. Workers share their `throttle`."""
    if config.forge is None:
        return None
    from patchkiln.forges.gitea import Gitea
    from patchkiln.forges.github import GitHub
    from patchkiln.forges.gitlab import GitLab
    from patchkiln.forges.throttle import THIS_PROCESS

    try:
        location = config.forge.locate(config.url)
    except ValueError as error:
        raise ConfigError(f"{config.name}: {error}") from None
    kinds: dict[str, type[Forge]] = {"github": GitHub, "gitlab": GitLab, "gitea": Gitea, "forgejo": Gitea}
    return kinds[config.forge.kind](config.forge, location, config.ca_file, throttle or THIS_PROCESS)
