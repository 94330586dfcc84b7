"""The tools that a model is given on a draft (`tools`), and their form for each API.

`agents` and `mcp` each need the extra of the same name.
"""
