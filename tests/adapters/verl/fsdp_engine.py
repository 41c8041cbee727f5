"""verl's real FSDP engine round a tiny Transformers model, which it loads from a folder. Import it inside a rank only.

No method of the engine is replaced.
"""

import contextlib
import functools
import io
import tempfile
from unittest import mock

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from verl.models.transformers import monkey_patch
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.workers import config as configs
from verl.workers.engine import EngineRegistry

from tests.adapters.verl.batches import VOCAB
from tests.adapters.verl.versions import VERL

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
VISION |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
IMAGE_TOKEN = VOCAB - 1
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"head_dim": 8}),
    "deep": ("Qwen3ForCausalLM", TEXT | {"head_dim": 8, "num_hidden_layers": 3}),  # verl offloads from three layers on
    "wide": ("Qwen3ForCausalLM", TEXT | {"head_dim": 8, "vocab_size": 1500}),  # several tiles of the kernels
    "softcap": ("Gemma2ForCausalLM", TEXT | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "scale": ("GraniteForCausalLM", TEXT | {"logits_scaling": 3.0}),
    "bias": ("PhiForCausalLM", TEXT),
    "vision": (
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": TEXT | {"head_dim": 8, "rope_parameters": MROPE},
            "vision_config": VISION,
            "image_token_id": IMAGE_TOKEN,
        },
    ),
}


@functools.cache
def checkpoint(model, tied):
    architecture, settings = MODELS[model]
    model_class, folder = getattr(transformers, architecture), tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    model = model_class(model_class.config_class(tie_word_embeddings=tied, **settings))
    with mock.patch("torch.distributed.is_initialized", lambda: False):  # or else only rank 0 would save its own
        model.save_pretrained(folder.name)
    return folder


def build_engine(
    model="qwen3", tied=False, strategy="fsdp2", dtype="fp32", ulysses=1, model_type="language_model", engine=(), **rest
):
    """As verl's TrainingWorker builds it. `rest` goes to the model's config, and building that imports the adapter."""
    # verl's activation offload mixes up two of SDPA's saved tensors, which share their memory.
    attention = "ulysses_sdpa" if ulysses > 1 else "eager" if rest.get("enable_activation_offload") else "sdpa"
    model_config = configs.HFModelConfig(
        path=checkpoint(model, tied).name,
        load_tokenizer=False,
        external_lib="logitless.adapters.verl",
        override_config={"attn_implementation": attention},
        **rest,
    )
    model_config.model_type = model_type
    engine_config = configs.FSDPEngineConfig(
        strategy=strategy,
        mixed_precision={"param_dtype": dtype},
        ulysses_sequence_parallel_size=ulysses,
        use_torch_compile=False,
        use_remove_padding=model_config.use_remove_padding,
        use_fused_kernels=model_config.use_fused_kernels,
        **dict(engine),
    )
    if VERL < (0, 8):  # it cannot read the layers' names from the set that Transformers 5 keeps them in
        layers = getattr(transformers, MODELS[model][0])._no_split_modules
        engine_config.wrap_policy["transformer_layer_cls_to_wrap"] = list(layers)
    built = EngineRegistry.new(
        model_type=model_type,
        backend=strategy,
        model_config=model_config,
        engine_config=engine_config,
        optimizer_config=configs.FSDPOptimizerConfig(lr=1e-3, total_training_steps=10),
        checkpoint_config=CheckpointConfig(),
    )
    torch.manual_seed(0)  # for LoRA's weights and a value head's
    with contextlib.redirect_stdout(io.StringIO()), mock.patch("verl.utils.model.load_valuehead_model", _value_model):
        built.initialize()
    return built


def add_images(batch):
    """One image of one token at the start of each sample, and the four rows of positions that Qwen-VL takes."""
    ids = batch["input_ids"]
    ids.values().clamp_(max=IMAGE_TOKEN - 1)[ids.offsets()[:-1]] = IMAGE_TOKEN
    positions = batch["position_ids"].values().expand(4, -1).contiguous()
    batch["position_ids"] = torch.nested.nested_tensor_from_jagged(positions, ids.offsets(), jagged_dim=2)
    pixels = torch.randn(len(batch), 4, 12, generator=torch.Generator().manual_seed(0))
    images = [{"pixel_values": x, "image_grid_thw": torch.tensor([[1, 2, 2]])} for x in pixels]
    tu.assign_non_tensor_stack(batch, "multi_modal_inputs", images)


def _value_model(local_path, torch_dtype, model_config, trust_remote_code):
    """verl's own loader insists on flash-attn."""
    return transformers.AutoModelForTokenClassification.from_pretrained(local_path, config=model_config)


def _ulysses_sdpa(module, query, key, value, attention_mask, position_ids=None, **_):
    """verl's Ulysses wrapper, with SDPA where it calls flash-attn."""
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    with mock.patch.object(monkey_patch, "_flash_attention_forward", _packed_sdpa):
        return monkey_patch._ulysses_flash_attention_forward(*inputs, None, None, position_ids=position_ids), None


def _packed_sdpa(query, key, value, *_, position_ids):
    mask = None  # a vision encoder has no positions, and attends to everything
    if position_ids is not None:
        sample = (position_ids[0] == 0).cumsum(0)
        mask = (sample[:, None] == sample).tril()
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(1, 2)


transformers.AttentionInterface.register("ulysses_sdpa", _ulysses_sdpa)
transformers.logging.disable_progress_bar()
