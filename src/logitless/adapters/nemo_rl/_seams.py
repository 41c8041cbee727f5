"""What the driver's side and the worker's both know about NeMo-RL."""

from logitless._hosts.seams import Host

NEMO_RL = Host("NeMo-RL", "nemo_rl", "Use a version that docs/nemo-rl.md names, or run without the adapter")
