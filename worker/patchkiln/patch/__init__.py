"""The patch engine. It is pure: calls and a tree in, new file contents or errors out.

`resolve` runs a batch. For each call, `parse` parses the text, `match` finds lines in the file, `place` chooses among
the matches, and `apply` writes the result to the tree in `staging`.
"""
