"""`python -m logitless.bench.megatron_step` runs trainers/megatron_step.py."""

from logitless.bench.trainers.megatron_step import main

if __name__ == "__main__":
    raise SystemExit(main())
