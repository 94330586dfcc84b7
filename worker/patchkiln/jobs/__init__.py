"""A job as values: what was asked, how far it has come, and how that is told to the caller."""
