"""The benchmark suite. Run it as `logitless-bench`; README.md in this folder has its cases, targets and source."""
