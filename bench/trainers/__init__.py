"""A whole training step in TRL and in verl's FSDP engine, with and without logitless. Each module is a script."""
