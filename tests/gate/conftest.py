collect_ignore = ["samples"]  # their tests fail on purpose
