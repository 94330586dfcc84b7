"""The one path that every job takes. Start at run.py, which calls a module for each stage."""
