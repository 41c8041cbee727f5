"""The op: its public functions, their arguments and their result. The passes are in `core`, which calls `backends`."""
