"""From per-token coefficients to gradients: `slab` rebuilds the logit gradient, and `products` multiplies it out."""
