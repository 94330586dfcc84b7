"""Lend the image's pip, pytest and ruff to an interpreter that has none of its own.

Their folder is kept off sys.path. There it would come before an editable install's import hook, and pip would take
its packages for installed ones.
"""

import sys

FOLDER = "/opt/patchkiln/tools"
TOOLS = {"pip", "pytest", "_pytest", "ruff", "uv"}
PYTEST_NEEDS = {"iniconfig", "packaging", "pluggy", "py", "pygments"}


def is_lent(name):
    if name in PYTEST_NEEDS:  # any of these may be the project under test, so only our own pytest brings them
        return getattr(sys.modules.get("_pytest"), "__file__", "").startswith(FOLDER)
    return name in TOOLS


class LastResort:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if not is_lent(name):
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [FOLDER])

    @staticmethod
    def find_distributions(context):
        if not is_lent(context.name):
            return ()
        from importlib.metadata import MetadataPathFinder

        return MetadataPathFinder.find_distributions(type(context)(name=context.name, path=[FOLDER]))


sys.meta_path.append(LastResort)
