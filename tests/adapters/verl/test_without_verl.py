"""What needs no verl: the twin of its kernel, and the refusal of a verl that differs."""

import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from logitless.adapters.verl import _fsdp, _megatron, _request, linear_cross_entropy
from tests.support.cases import make
from tests.support.oracle import oracle


@pytest.mark.parametrize("reduction", ["none", "sum", "Mean"])
def test_linear_cross_entropy_flattens_and_reduces_only_the_log_probs(reduction):
    hidden, weight, labels = make((6, 1))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    got = linear_cross_entropy(hidden, weight, labels.T, 0.7, reduction)  # [s, 1, H] with [1, s], as verl calls it

    full = oracle(hidden[:, 0], weight, labels[:, 0], temperature=0.7)
    reduce = {"none": torch.clone, "sum": torch.sum, "Mean": torch.mean}[reduction]
    want = reduce(full.log_probs).float(), full.entropy.float()
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)
    got_grads, want_grads = (torch.autograd.grad(x.sum() + 0.3 * y.sum(), inputs) for x, y in (got, want))
    torch.testing.assert_close(got_grads, want_grads, rtol=2e-5, atol=2e-5)


def test_linear_cross_entropy_refuses_bad_arguments():
    hidden, weight, labels = make()
    with pytest.raises(ValueError, match="reduction must be one of 'none', 'sum', 'mean', got 'max'"):
        linear_cross_entropy(hidden, weight, labels, 1.0, "max")
    with pytest.raises(ValueError, match="one label per hidden state"):
        linear_cross_entropy(hidden, weight, labels[1:])
    with pytest.raises(TypeError, match="weight must be a torch.Tensor"):
        linear_cross_entropy(hidden, None, labels)


class Engine:
    prepare_model_inputs = _maybe_enable_fused_kernels = print

    def forward_step(self, batch_iter, model, postprocess_micro_batch_func): ...


@pytest.mark.parametrize(
    ("engine", "getter", "needs"),
    [
        (None, "get_mcore_engine_forward_fn", "engine.MegatronEngineWithLMHead"),
        (Engine, "renamed", "verl.models.mcore.get_mcore_engine_forward_fn"),
        (
            type("Engine", (Engine,), {"forward_step": lambda self, batch, model: None}),
            "get_mcore_engine_forward_fn",
            r"Engine.forward_step\(batch_iter, model",
        ),
    ],
)
def test_an_unknown_megatron_seam_is_an_error(engine, getter, needs):
    with pytest.raises(RuntimeError, match=f"it needs {needs}.*Use verl 0.7.1 to 0.10"):
        _megatron._check_seams(_module(MegatronEngineWithLMHead=engine), SimpleNamespace(**{getter: print}))


def _module(**classes):
    module = ModuleType("engine")
    vars(module).update(classes)
    return module


@pytest.mark.parametrize(
    ("change", "needs"),
    [
        ({"_build_module": None}, "Engine._build_module"),
        ({"forward_step": lambda self, batch: None}, r"Engine.forward_step\(micro_batch, loss_function\)"),
        ({"prepare_model_outputs": None}, "Engine.prepare_model_outputs"),
    ],
)
def test_an_unknown_fsdp_seam_is_an_error(change, needs):
    names = "_build_module", "forward_step", "prepare_model_inputs", "prepare_model_outputs"
    engine = type("Engine", (), dict.fromkeys(names, lambda self, micro_batch, loss_function, output: None) | change)
    with pytest.raises(RuntimeError, match=f"it needs {needs}.*Use verl 0.7.1 to 0.10"):
        _fsdp.patch_engine(_module(FSDPEngineWithLMHead=engine, FSDPEngineWithValueHead=engine))


LATER_VERL = {
    "__init__.py": "__version__ = '9.0'",
    "workers/config/model.py": "class HFModelConfig: ...",
    "workers/engine/base.py": "class EngineRegistry:\n  new = classmethod(lambda cls, model_type, backend: 'built')",
    "workers/engine/fsdp/transformer_impl.py": "class RenamedEngine: ...",
}
JOB = """
import verl, logitless.adapters.verl, verl.workers.engine.fsdp.transformer_impl
from verl.workers.engine.base import EngineRegistry

for engine in [("value_model", "fsdp"), ("language_model", "fsdp2"), ("language_model", "megatron")]:
    try:
        print(EngineRegistry.new(*engine))
    except RuntimeError as error:
        print(error)
"""


def _run_with_verl(folder, files, script):
    for name, source in files.items():
        path = folder / "verl" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=300)


def test_only_a_job_that_builds_an_engine_without_its_seam_is_refused(tmp_path):
    job = _run_with_verl(tmp_path, LATER_VERL, JOB)
    assert job.returncode == 0, job.stderr
    value_model, fsdp, megatron = job.stdout.splitlines()
    assert value_model == "built"
    assert "does not fit verl 9.0: it needs verl.workers.engine.fsdp.transformer_impl.FSDPEngineWithLMHead" in fsdp
    assert "does not fit verl 9.0: it needs the module verl.workers.engine.megatron.transformer_impl" in megatron


def test_a_verl_without_engines_fails_the_import(tmp_path):
    job = _run_with_verl(tmp_path, {"__init__.py": "__version__ = '9.0'"}, "import verl, logitless.adapters.verl")
    assert "RuntimeError: logitless does not fit verl 9.0: it needs the module verl." in job.stderr


def test_a_misspelt_option_is_refused_and_verls_own_are_not():
    def options(**given):
        return _request.Options.of(SimpleNamespace(model_config=SimpleNamespace(fused_kernel_options=given)))

    assert options(impl_backend="torch", tolerance=0.01).of_op == {"tolerance": 0.01}
    with pytest.raises(TypeError, match="no entry tolerence. Did you mean logitless's tolerance"):
        options(tolerence=0.01)
