"""Reading, writing and landing commits with the git CLI."""
