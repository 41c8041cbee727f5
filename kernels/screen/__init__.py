"""The int8 screen behind `tolerance`: the tile matmul first runs on operands from `quantize`, and `redo` then says
which tiles each token needs exactly.
"""
