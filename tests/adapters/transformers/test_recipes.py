"""The recipes of docs/any-trainer.md that need more than one process or another package."""

import re
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import logitless
from tests.hosts.changes import no_fallback
from tests.support.ranks import rank_device, run_ranks

transformers = pytest.importorskip("transformers")

from logitless.adapters.transformers import patch, unpatch  # noqa: E402
from tests.adapters.transformers.models import assert_same_gradients, gradients, padded_batch, tiny_model  # noqa: E402


def run_recipe(title, **names):
    page = (Path(__file__).parents[3] / "docs/any-trainer.md").read_text(encoding="utf-8")
    exec(re.search(rf"\*\*{title}.*?```py\n(.*?)```", page, re.DOTALL)[1], names)
    return names


class OwnModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lm_head = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50, bias=False)

    def forward(self, ids):
        return self.lm_head(self.embedding(ids))


def own_trainer():
    model, reference = (OwnModel().to(rank_device()) for _ in range(2))
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=init_device_mesh(rank_device().type, (2,)))
    ids = torch.arange(24, device=rank_device()).view(2, 3, 4)
    with no_fallback():
        mine = ids[torch.distributed.get_rank()]
        run_recipe("A trainer of your own", logitless=logitless)["train_step"](model, mine, 2 * mine)
    wanted = torch.nn.functional.cross_entropy(reference(ids).flatten(0, 2) / 0.7, 2 * ids.flatten())
    got = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    assert_same_gradients(got, gradients(reference, wanted))


def test_a_trainer_of_your_own_under_fsdp():
    run_ranks(2, own_trainer)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_qlora(tmp_path):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    tiny_model("llama", "cpu", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    names = {name: getattr(transformers, name) for name in ("AutoModelForCausalLM", "BitsAndBytesConfig")}
    names |= {"get_peft_model": peft.get_peft_model, "LoraConfig": peft.LoraConfig, "patch": patch, "name": tmp_path}
    model = run_recipe("QLoRA", **names)["model"].train()
    ids = padded_batch(model.device)["input_ids"]
    with no_fallback():
        got = gradients(model, model(input_ids=ids, labels=ids).loss)
    unpatch(model)
    assert_same_gradients(got, gradients(model, model(input_ids=ids, labels=ids).loss))
