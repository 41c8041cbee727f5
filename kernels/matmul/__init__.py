"""The one tile matmul: `launch` starts `portable` or `hopper`, which follow `schedule` with the sizes of `tiles`.

A launch covers the live slots, or the strips of a `work_list`.
"""
