from tests.checked_projects import _plain, backend, plain, project

__all__ = ["_plain", "backend", "plain", "project"]
