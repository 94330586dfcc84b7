"""Reading, writing and landing commits with the git CLI.

Start at repository.py, which the rest of Patchkiln uses. Behind it is either local.py or remote.py, and each of those
keeps candidates in a private git dir (cache.py) until they land.
"""
