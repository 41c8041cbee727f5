"""Numbers that the kernels share with the plain-PyTorch backend. This file does not need Triton."""

# Stands for a logit of -inf. It is finite, so that 0 × ABSENT and ABSENT − ABSENT are 0.
ABSENT = -1e38

# exp() of anything lower is 0 in fp32. Clamping here keeps p·log p from becoming 0 × -inf.
MIN_EXPONENT = -200.0
