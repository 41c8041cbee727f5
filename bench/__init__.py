"""The benchmark suite. Run it as `logitless-bench`; docs/benchmarks.md is its manual.

_shapes.py, _cases.py   what can be measured, and the targets
_measure/               fills in the cells of a run
_results.py             a run and its JSON file: all that passes from measuring to reporting
_report/                turns a run into tables and a plot
trainers/               a whole training step in each trainer, with and without logitless
"""
