"""The one tile matmul: `launch` starts `portable` or `hopper`, which follow `schedule` with the sizes of `tiles`."""
