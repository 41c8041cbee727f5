"""Reporting: the `verdicts` on a finished run, its `tables` and its `plot`. Nothing here needs a GPU."""
