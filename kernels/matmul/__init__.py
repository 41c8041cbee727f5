"""The one tile matmul: `launch` starts `portable` or `hopper` on a list of K-`segments`.

A launch covers the live slots, or the strips of a `work_list`, whose hidden states it has to `gather`. `tiling` says
where each tile is, and the `tile_scheduler` which CTA computes it. With a teacher each tile has two products, which the
epilogue combines in `pieces`.
"""
