"""verl's Ray SFT trainer from its command line, on a cluster that the test starts on the loopback address.

It takes minutes, so it runs only with LOGITLESS_RAY_JOB=1. verl's workers import uvicorn and fastapi.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(os.environ.get("LOGITLESS_RAY_JOB") != "1", reason="runs only with LOGITLESS_RAY_JOB=1")

ROOT = Path(__file__).parents[3]
WORKERS = min(2, torch.cuda.device_count()) or 2
WORDS = ["<pad>", "<end>", "user", "assistant", *map(str, range(60))]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture
def cluster():
    """The environment of a job on a new cluster, which talks to nothing but this machine's loopback address."""
    with tempfile.TemporaryDirectory(prefix="ray-") as folder, socket.socket() as probe:  # short, for Ray's sockets
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        # Without this file in its home, Ray asks the clouds' metadata servers where it runs, even with usage stats off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        Path(folder, "cpu_platform.py").write_text("from tests.support.no_gpu import verl\nverl.install()")
        env = os.environ | {
            "HOME": folder,
            "PYTHONPATH": os.pathsep.join([folder, str(ROOT), *sys.path]),
            "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes the node's address 127.0.0.1
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),  # for this cluster and its jobs alone
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or `ray start` still reports that usage stats are off
            "RAY_DEDUP_LOGS": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "DIST_INIT_METHOD": f"file://{folder}/store",  # torch's TCP store listens everywhere, and looks names up
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": "0",
        }
        start = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
        start += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        start += [f"--temp-dir={folder}", f"--object-store-memory={2**27}"]
        start += [f"--num-gpus={WORKERS}", f"--num-cpus={10 * WORKERS + 1}"]  # verl reserves ten CPUs a worker
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(start, cwd=folder, env=env, start_new_session=True, **pipes) as head:
            try:
                output = ""
                while "Ray runtime started" not in output:
                    line = head.stdout.readline()
                    assert line, f"Ray did not start:\n{output}"
                    output += line
                yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
            finally:
                os.killpg(head.pid, signal.SIGKILL)


def write_model_and_data(folder):
    """A tiny Qwen3 with a tokenizer of whole numbers, and chats in which the answer counts on from the question."""
    import pandas
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = Qwen3Config(vocab_size=len(WORDS), num_hidden_layers=2, head_dim=8, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(folder / "model")

    def turn(role, start, stop):
        return {"role": role, "content": " ".join(map(str, range(start, stop)))}

    chats = [[turn("user", n, n + 3), turn("assistant", n + 3, n + 6 + n % 4)] for n in range(32)]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def run_job(folder, env, name, *overrides):
    """What the job printed, and the metrics of each step."""
    command = [sys.executable, "-m", "verl.trainer.sft_trainer_ray", *overrides]
    command += [f"model.path={folder}/model", "+model.override_config.attn_implementation=sdpa"]
    command += ["data.train_files=chats.parquet", "data.val_files=chats.parquet", "data.train_batch_size=8"]
    command += ["engine.strategy=fsdp2", "+engine.mixed_precision.param_dtype=fp32", "optim.lr=1e-2"]
    command += [f"trainer.n_gpus_per_node={WORKERS}", "trainer.total_epochs=2", "trainer.logger=[file]"]
    command += [f"trainer.default_local_dir={folder}/{name}"]
    command += [f"trainer.device={'cuda' if torch.cuda.is_available() else 'cpu'}"]
    env = env | {"VERL_FILE_LOGGER_PATH": f"{name}.jsonl"}
    Path(env["DIST_INIT_METHOD"].removeprefix("file://")).unlink(missing_ok=True)  # the last job's
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    steps = [json.loads(line)["data"] for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    return done.stdout + done.stderr, steps


def test_a_job_with_the_adapter_trains_like_one_without(cluster, tmp_path):
    write_model_and_data(tmp_path)
    stock_output, stock = run_job(tmp_path, cluster, "stock")
    adapter = "model.external_lib=logitless.adapters.verl", "model.use_fused_kernels=True"
    output, ours = run_job(tmp_path, cluster, "ours", *adapter)

    said = [line for line in output.splitlines() if "logitless " in line]
    assert len(said) == WORKERS, said
    assert all("TrainingWorker" in line and "now computes the log-probs of verl's FSDP engine" in line for line in said)
    assert "logitless " not in stock_output
    for name, count in (("train/loss", 8), ("train/grad_norm", 8), ("val/loss", 1)):
        got, want = ([step[name] for step in steps if name in step] for steps in (ours, stock))
        assert len(want) == count and got == pytest.approx(want, rel=1e-3), name
    assert ours[-1]["val/loss"] < ours[0]["train/loss"] - 0.5
    assert (tmp_path / "ours/global_step_8").is_dir()
