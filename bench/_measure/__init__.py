"""Measuring: `plan` lists the cells of a run, and `session` fills them in, with a `runner` for each contender.

A runner makes a `batch`, builds the contender's call on it (`calls`, `peers`), and takes its time and memory
(`timing`). The session compares the results with the fp64 `reference`.
"""
