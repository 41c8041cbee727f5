"""Training with the patch: main_grad, the optimizer and checkpoints."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import __version__, dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logitless.megatron import forward_logprobs, patch
from tests.megatron import checks, models

SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}


def fuse_accumulation(model):
    """On the head alone, as a user without Apex does."""
    model.output_layer.gradient_accumulation_fusion = True


class WeightSizedTensors(TorchDispatchMode):
    """Lists the operators that make a new tensor, with memory, of a weight's shape."""

    def __init__(self, weight):
        super().__init__()
        self.shape, self.makers = weight.shape, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.shape == self.shape]
        aliases = any(output.alias_info is not None for output in function._schema.returns)
        self.makers += [function for x in made if not x._is_zerotensor() and not aliases]
        return result


def accumulation_fusion(mode, ddp, **config):
    config["gradient_accumulation_fusion"] = False
    batches = [checks.make_batch(seed) for seed in range(2)]
    expected = checks.schedule_step(checks.build_chunks(ddp=ddp, **config), mode, False, batches)
    chunks = checks.build_chunks(ddp=ddp, prepare=fuse_accumulation, **config)
    patch(chunks)
    for _ in range(2):
        with checks.no_logits():
            actual = checks.schedule_step(chunks, mode, True, batches)
        checks.assert_same(actual, expected, config.get("dtype", torch.float32))


@pytest.mark.parametrize("mode", ["patch", "token_loss"])
@pytest.mark.parametrize(
    ("layout", "ddp", "config"),
    [
        ({}, {"grad_reduce_in_fp32": False}, {"dtype": torch.bfloat16}),
        ({"dp": 2}, {"overlap_grad_reduce": True}, {"dtype": torch.bfloat16}),
        ({"dp": 2}, {"overlap_grad_reduce": True}, {"tied": True}),
        ({"pp": 2}, {}, {"tied": True}),
        ({"tp": 2}, {}, {"sequence_parallel": True}),
    ],
    ids=["bf16 main_grad", "overlap bf16", "overlap tied", "pp tied", "tp sp"],
)
def test_gradient_accumulation_fusion_on_the_head_alone(layout, ddp, config, mode):
    checks.on_ranks(accumulation_fusion, mode, ddp, **layout, **config)


def main_grad_is_written_in_place(mode):
    (model,) = checks.build_chunks(ddp={"overlap_grad_reduce": True}, vocab=112)
    weight = model.module.output_layer.weight
    model.module.embedding.requires_grad_(False)  # its gradient has the same shape
    patch(model)
    model.zero_grad_buffer()
    loss, _ = checks.forward(model, checks.make_batch(), mode, True)
    assert not weight.main_grad.any(), "a loss that is never backpropagated must leave no trace"
    with model.no_sync(), WeightSizedTensors(weight) as made:
        loss.backward()
    once = weight.main_grad.clone()
    assert not made.makers, made.makers
    assert once.any() and weight.grad is None

    loss, _ = checks.forward(model, checks.make_batch(), mode, True)
    loss *= 1024  # in place, as the schedule scales it
    with model.no_sync():
        loss.backward()
    checks.assert_same({"dW": weight.main_grad}, {"dW": 1025 * once})


@pytest.mark.parametrize("mode", checks.MODES)
def test_main_grad_takes_the_scaled_gradient_without_a_temporary(mode):
    checks.on_ranks(main_grad_is_written_in_place, mode, interpret=True)


def make_trainer(fused, ddp, **config):
    chunks = checks.build_chunks(ddp=ddp, **config)
    if fused:
        patch(chunks)
    settings = OptimizerConfig(
        lr=0.01,
        adam_eps=1e-4,  # Adam would blow rounding errors in near-zero gradients up to whole steps
        use_distributed_optimizer=True,
    )
    settings.overlap_param_gather = ddp.get("overlap_param_gather", False)  # not yet a field in 0.13
    return chunks, get_megatron_optimizer(settings, chunks)


def train(chunks, optimizer, mode, fused, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        found = checks.schedule_step(chunks, mode, fused, [checks.make_batch()])
        assert optimizer.step()[0]
        losses.append(found.get("0.loss", torch.zeros(())).sum())
    return torch.stack(losses)


def weights(chunks):
    for chunk in chunks:
        if chunk.ddp_config.overlap_param_gather:
            chunk.disable_forward_pre_hook()  # finishes the gather
    return {name: value.detach() for name, value in chunks[0].named_parameters()}


def loss_curves(mode, steps, ddp, **config):
    runs = []
    for fused in (False, True):
        chunks, optimizer = make_trainer(fused, ddp, **config)
        runs.append({"losses": train(chunks, optimizer, mode, fused, steps)} | weights(chunks))
    checks.assert_same(runs[1], runs[0])
    assert runs[1]["losses"][-1] < runs[1]["losses"][0]


def test_twenty_steps_give_the_same_loss_curve():
    checks.on_ranks(loss_curves, "patch", 20, SHARDED, tp=2, sequence_parallel=True, tied=True)


@pytest.mark.parametrize("mode", checks.MODES)
def test_overlapped_parameter_gather_with_the_head_in_its_own_bucket(mode):
    checks.on_ranks(loss_curves, mode, 3, SHARDED | {"overlap_param_gather": True, "bucket_size": 1}, dp=2)


def sharded_state(chunks, optimizer, loading):
    model = chunks[0].module.sharded_state_dict()
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
    return {
        "model": model,
        "optimizer": optimizer.sharded_state_dict(model, is_loading=loading, metadata=metadata),
    }


def save_and_go_on(folder, fused, tied):
    chunks, optimizer = make_trainer(fused, SHARDED, num_layers=2, tied=tied)
    train(chunks, optimizer, "patch", fused, 2)
    dist_checkpointing.save(sharded_state(chunks, optimizer, False), folder)
    return {"losses": train(chunks, optimizer, "patch", fused, 3)}


def load_and_go_on(folder, fused, tied):
    chunks, optimizer = make_trainer(fused, SHARDED, num_layers=2, tied=tied, seed=5)
    # Without Apex, the optimizer needs a state to load into, and 0.16 a step count that it never saved.
    train(chunks, optimizer, "patch", fused, 1)
    inner = optimizer.chained_optimizers[0]
    fill = inner._set_main_param_and_optimizer_states
    inner._set_main_param_and_optimizer_states = lambda p, saved: fill(p, {"step": torch.tensor(2.0)} | saved)

    state = dist_checkpointing.load(sharded_state(chunks, optimizer, True), folder)
    chunks[0].module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    # Megatron gives all parameters one step tensor, which torch's Adam would advance once for each of them.
    for moments in inner.optimizer.state.values():
        if "step" in moments:
            moments["step"] = moments["step"].clone()
    return {"losses": train(chunks, optimizer, "patch", fused, 3)}  # all but the first rest on Adam's state


@pytest.mark.slow
@pytest.mark.skipif(__version__.startswith("0.13"), reason="it cannot reload optimizer state on new torch")
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("saved_fused", [True, False], ids=["saved patched", "saved stock"])
def test_checkpoints_cross_between_patched_and_stock_layouts(tmp_path, saved_fused, tied):
    layouts = [{"tp": 2}, {"pp": 2}][:: 1 if saved_fused else -1]
    expected = checks.on_ranks(save_and_go_on, str(tmp_path), saved_fused, tied, **layouts[0])[-1]
    actual = checks.on_ranks(load_and_go_on, str(tmp_path), not saved_fused, tied, **layouts[1])[-1]
    checks.assert_same(actual, expected)


def collect_log_probs(**config):
    model, batch = models.wrap(models.build_gpt(**config)), checks.make_batch()

    def forward_step(_, model):
        out = forward_logprobs(model, *batch.args, labels=batch.labels, temperature=batch.temperature, mask=batch.mask)
        return out, lambda out, non_loss_data: out

    b, s = batch.labels.shape
    with torch.no_grad():
        (out,) = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter([batch]),
            model=[model],
            num_microbatches=1,
            seq_length=s,
            micro_batch_size=b,
            forward_only=True,
            collect_non_loss_data=True,
        )
        want = checks.stock_logprobs(model(*batch.args), batch)
    checks.assert_same({"log_probs": out.log_probs}, {"log_probs": want.log_probs})


def test_the_schedule_collects_log_probs_of_a_mixture_of_experts():
    """It then asks the step's output for its device."""
    checks.on_ranks(collect_log_probs, num_moe_experts=2, moe_router_topk=1, moe_router_pre_softmax=True)
