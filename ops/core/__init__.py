"""The forward and backward passes, written once for both backends, and their ties to autograd and the ranks."""
