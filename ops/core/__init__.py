"""The passes of the op, for either backend.

`forward` (or `teacher_forward`) gathers and `merge`s the ranks' statistics. `backward` turns upstream gradients into
the `logit_grad`, whose slabs the `driver` multiplies out; `bands` says what it may skip. `autograd`, `custom_ops` and
`one_pass` tie the two passes together. `types` has what they hand each other.
"""
