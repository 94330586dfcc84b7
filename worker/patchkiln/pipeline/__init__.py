"""The one path from a request to a commit. It knows nothing of Celery or Redis."""
