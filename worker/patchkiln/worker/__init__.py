"""The Celery worker, whose pool runs the checks, and its maintenance process, which does all that must not wait."""
