"""The passes that launch the Triton kernels. Each takes a `Launcher` and a `Plan`, and only allocates and launches.

`forward` runs a `scan` of the vocabulary into a `workspace`, and `teacher` does so for two heads. `backward` makes
`slabs` and multiplies them out into `gradients`. `one_pass` is the one-pass loss, over the same slabs. `head` prepares
the operands, and `passes` runs a pass with its compiled kernels.
"""

from .backward import backward, kept_bands
from .forward import forward
from .one_pass import OnePass
from .passes import run_pass, variant_of

__all__ = ["OnePass", "backward", "forward", "kept_bands", "run_pass", "variant_of"]
