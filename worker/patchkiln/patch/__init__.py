"""The patch engine. It is pure: calls and a tree in, new file contents or errors out.

`resolve` runs a batch, and `apply` writes each call's result to the tree in `staging`. For V4A, `parse` parses the
text, `match` finds lines in the file, and `place` chooses among the matches. `unified_parse` and `unified` do that for
a unified diff, and `strings` for a replacement or an insertion. Last, `storing` makes the files what `git add` would
store.
"""
