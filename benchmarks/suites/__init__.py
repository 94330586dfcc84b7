"""Real projects' own checks, on real changes and on one-line breaks. `scenario.py` says what is timed."""
