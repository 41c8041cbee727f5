"""Refuses a NeMo-RL that lacks something the adapter hooks into."""

from logitless._hosts.seams import Host

NEMO_RL = Host("NeMo-RL", "nemo_rl", "Use a version that docs/nemo-rl.md names, or run without the adapter")
