"""The one stand-in for a missing GPU, with a module for each trainer.

A trainer's `install()` does nothing where there is a GPU. It lasts for the life of the process, so call it in a rank
of `run_ranks`, not in pytest's own. To run a script or a module under it, from the root of a checkout:

    python -m tests.support.no_gpu megatron script.py ...
    python -m tests.support.no_gpu megatron -m module ...
"""
