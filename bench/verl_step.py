"""`python -m logitless.bench.verl_step` runs trainers/verl_step.py."""

from logitless.bench.trainers.verl_step import main

if __name__ == "__main__":
    main()
