"""From hidden states to per-token statistics: `reduction` reduces each tile of logits, and `merge` joins the tiles.

`pair` is the epilogue for a student with its teacher. `tile_kls` and `kl_sums` give the divergences. `top_k`, `pick`
and `band_mass` each serve one option.
"""
