"""What the Megatron patch and the adapters share. A host is a library whose model or trainer they run inside.

logits.py        `DeferredLogits`, the tensor that a head returns in place of its logits
transform.py     the scale and softcap that it records
head.py          the head's inputs that it keeps, and how they reach the op
graph.py         its place in the autograd graph
changes.py       the check that those inputs have not changed since
linear_head.py   `HeadCall`, which makes a `torch.nn` head return one (Megatron's is megatron/_call.py)
options.py       the check of the options that a host takes at set-up
seams.py         `Host`, which refuses a version of a library that an adapter does not fit
replaced.py      swapping an attribute for the length of a block
per_thread.py    the same, for one thread only
"""
