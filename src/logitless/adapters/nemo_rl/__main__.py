"""Runs a NeMo-RL script with the adapter on."""

import os
import runpy
import sys

from . import enable


def _main() -> None:
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        sys.exit("usage: python -m logitless.adapters.nemo_rl SCRIPT [ARGUMENT ...], as in examples/run_sft.py")
    enable()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))  # as `python SCRIPT` does
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
