"""The benchmark suite. Run it as `logitless-bench`; docs/benchmarks.md is its manual.

__main__.py, _flags.py  the command
_cases.py               what can be measured, and its targets; _shapes.py and _studies.py say at what sizes
_measure/               fills in the cells of a run
_results.py             a run and its JSON file: all that passes from measuring to reporting
_report/                turns a run into tables and a plot
trainers/               a whole training step in each trainer, with and without logitless
"""
