"""The two ways to do the work on logits: `fused` launches the Triton kernels, and `unfused` is plain PyTorch."""
