"""From hidden states to per-token statistics: `reduction` reduces each tile of logits, and `merge` joins the tiles.

`scan` runs one head's matmul, and `pair_scan` a student's with its teacher's. `tile_kls` and `kl_sums` give the
divergences. `top_k`, `pick` and `band_mass` each serve one option.
"""
