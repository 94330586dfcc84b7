"""The Celery worker, whose pool runs the checks, and its steward, which does all that must not wait for them."""
