"""The tools that a model is given on a draft (`tools`), and the ways to run them.

`agents` and `mcp` each need the extra of the same name.
"""
