"""What needs a new process: a worker that gets the adapter from a pickle."""

import os
import subprocess
import sys
from pathlib import Path

from tests.adapters.verl.versions import from_0_9

ROOT = Path(__file__).parents[3]
# verl 0.9.1's TrainingWorkerConfig with our external_lib line, as Ray pickled it under the release 5cf4b3f.
STORED_CONFIG = Path(__file__).with_name("data") / "worker_config_5cf4b3f.pkl"
WORKER = """
import pickle, sys
sys.modules["megatron"] = None
config = pickle.loads(sys.stdin.buffer.read())
assert config.model_config.external_lib in sys.modules
assert "verl.workers.engine" not in sys.modules, "a process that does not train must not pay for the engines"
assert b"logitless.adapters.verl._activation" in pickle.dumps(config)

from verl.workers.engine import FSDPEngineWithLMHead
print(FSDPEngineWithLMHead.forward_step.__code__.co_filename)
"""


def run(*args, **kwargs):
    env = os.environ | {"TRITON_INTERPRET": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, *args], cwd=ROOT, env=env, capture_output=True, timeout=600, **kwargs)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@from_0_9
def test_a_config_pickled_by_the_release_still_brings_the_adapter():
    assert run("-c", WORKER, input=STORED_CONFIG.read_bytes()).strip().endswith("adapters/verl/_fsdp.py")
