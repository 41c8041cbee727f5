"""The benchmark suite. Run it as `logitless-bench`; docs/benchmarks.md is its manual."""
