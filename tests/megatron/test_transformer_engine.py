"""Transformer Engine's layer specs. These run wherever it is installed."""

import pytest
import torch

pytest.importorskip("megatron.core")
pytest.importorskip("transformer_engine.pytorch")

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

from logitless.megatron import patch
from tests.megatron import checks as checks
from tests.megatron import models as models

pytestmark = pytest.mark.gpu


def build(vp_stage=None, **config):
    if models.has_option("transformer_impl"):
        config["transformer_impl"] = "transformer_engine"
    config = models.make_config(torch.bfloat16, hidden_size=128, ffn_hidden_size=128, init_method_std=0.1, **config)
    torch.manual_seed(0)
    spec = get_gpt_layer_with_transformer_engine_spec()
    return GPTModel(config, spec, models.VOCAB, models.MAX_LENGTH, position_embedding_type="rope").cuda()


def compare(mode, status, **config):
    batches = [checks.make_batch(packed=True)]
    expected = checks.schedule_step(checks.build_chunks(build, **config), mode, False, batches)
    chunks = checks.build_chunks(build, **config)
    assert patch(chunks)[0].status == status
    checks.assert_same(checks.schedule_step(chunks, mode, True, batches), expected, torch.bfloat16)


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize("tp", [1, 2])
def test_layer_spec(tp, mode):
    checks.on_ranks(compare, mode, "fused", tp=tp, sequence_parallel=tp > 1)


def test_the_fp8_output_head_takes_the_fallback():
    checks.skip_without("fp8_output_proj")
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("MXFP8 needs a Blackwell GPU")
    checks.on_ranks(compare, "patch", "unfused", fp8="e4m3", fp8_recipe="mxfp8", fp8_output_proj=True)
