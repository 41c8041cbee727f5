"""What `defer_logits`, the patches and the adapters share. A host is a library whose model or trainer they run inside.

The stand-in, from the outside in:

logits.py        `DeferredLogits`, the tensor that a head returns in place of its logits
table.py         the operations that it understands, one handler each
virtual.py       what those work on: a description of the logits that a stand-in stands for
transform.py     the scale and softcap in that description
scoring.py       how a description reaches the op, and how questions share a pass
head.py          the head's inputs
tape.py          the record from which the real logits are computed, if they have to be
graph.py         the stand-in's place in the autograd graph
changes.py       the check that the head's inputs have not changed since its call
obstacles.py     why a head has to run for real
linear_head.py   `HeadCall`, which makes a `torch.nn` head return one (Megatron's is megatron/_head.py)

For every host:

options.py       the options that a host takes at set-up, and the report that a patch gives
seams.py         `Host`, which refuses a version of a library that an adapter does not fit
replaced.py      swapping an attribute for the length of a block
per_thread.py    the same, for one thread only
"""
