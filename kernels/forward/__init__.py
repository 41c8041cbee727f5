"""From hidden states to per-token statistics: `scan` reduces each tile of logits, and `merge` joins the tiles."""
