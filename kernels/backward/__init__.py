"""From per-token coefficients to gradients: `slab` rebuilds the logit gradient, and `products` multiplies it out.

`teacher_slab` rebuilds it from two heads, and `kept_slab` and `exponentials` from what forward kept. `choose_bands` and
`bands` say which parts of it the sparse backward computes.
"""
