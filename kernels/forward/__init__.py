"""From hidden states to per-token statistics: `scan` reduces each tile of logits, and `merge` joins the tiles.

`top_k`, `pick`, `band_mass` and `kl_sums` each serve one option.
"""
