"""From per-token coefficients to gradients: `slab` rebuilds the logit gradient, and `products` multiplies it out.

`teacher_slab` rebuilds it from two heads, and `kept_slab` from what forward kept. `bands` plans which parts of it the
sparse backward computes.
"""
