"""The one tile matmul: `launch` starts `portable` or `hopper`, which follow `schedule` with the sizes of `tiles`.

A launch covers the live slots, or the strips of a `work_list`, whose hidden states it has to `gather`. Its blocks share
the tiles by `turns`. With a teacher each tile has two products, which the epilogue combines in `pieces`.
"""
