"""The tile matmul for Hopper, in Gluon: a warp-specialized `kernel` with a `producer` and two `consumer` warpgroups.

The producer takes the tiles, fills a `pipeline` of shared-memory stages, and runs ahead across tile boundaries. Each
consumer has half of a tile's rows and its own pace, so one can use the tensor cores while the other is in its epilogue.
With a teacher the eight warps are one consumer.
"""
