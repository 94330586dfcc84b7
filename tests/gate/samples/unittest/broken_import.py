raise ImportError("no module named stock")
