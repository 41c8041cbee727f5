"""The op. `logprobs` and `token_loss` check their `arguments`, get a `plan`, and have `run` carry it out.

`run` calls the passes of `fused`, which launch the kernels, or those of `reference`, the fallback in plain PyTorch.
"""
