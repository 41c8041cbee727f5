"""Measuring: `plan` lists the cells of a run, and `session` fills them in, with a `runner` for each contender.

A runner makes a `batch`, from a seed or from saved `activations` such as a model's `rollouts`. It builds the
contender's call on it (`calls`, `peers`, `peer_calls`), and takes its time and memory (`timing`; for some cases with
`streams`). The session compares the results with the fp64 `reference`.
"""
