"""A pytest plugin that tells the worker of failures as they happen, and follows its orders. PYTEST_DONT_REWRITE

This package is copied into the sandbox as `patchkiln_pytest`, so it imports nothing of Patchkiln's. Any Python must
be able to read this file. With an old Python or pytest the plugin does nothing, and the check runs as it is written.
"""

import os
import sys

import pytest

# The tests, and any pytest that they start, get the variables and the path that they would have had without us.
sys.path[:] = [folder for folder in sys.path if folder != __path__[0].rpartition("/")[0]]
for _name in ("PYTHONPATH", "PYTEST_PLUGINS"):
    _value = os.environ.pop(_name, "").partition(":" if _name == "PYTHONPATH" else ",")
    if _value[1]:
        os.environ[_name] = _value[2]
_orders = os.environ.pop("PATCHKILN_PYTEST")


def _load(name):  # type: (str) -> None
    """Import a module of this package under no file's name, so that coverage does not count it as the project's."""
    module = sys.modules[__name__ + "." + name] = type(sys)(__name__ + "." + name)
    module.__package__ = __name__
    with open(__path__[0] + "/" + name + ".py", "rb") as source:  # noqa: PTH123
        exec(compile(source.read(), "<patchkiln>", "exec"), vars(module))


if sys.version_info >= (3, 8) and hasattr(pytest, "version_tuple"):  # which is new in pytest 7

    def pytest_addoption(pluginmanager):  # type: (pytest.PytestPluginManager) -> None
        _load("hooks")
        _load("mapping")
        sys.modules[__name__ + ".hooks"].register(pluginmanager, _orders)
