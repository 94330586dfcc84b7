"""The rules that turn a change and its check results into yes or no. Pure: nothing here runs anything."""
