"""Measuring: `plan` lists the cells of a run, and `session` fills them in, with a `runner` for each contender.

A runner makes a `batch`, from a seed or from saved `activations` such as a model's `rollouts`. It builds the
contender's call on it (`calls`): the op's, a peer's (`peers`, `peer_calls`), or a trainer's (`interfaces`, `verl`,
`models`). It takes the time and memory (`timing`; for some cases with `streams`).
The session compares the results with the fp64 `reference`.
"""
