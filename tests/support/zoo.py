"""Build any of transformers' causal LMs tiny, by shrinking its default config, and put it through its paces."""

import contextlib
import warnings
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from hf_icv import ExponentialDecay, ProbeConfig, SteeredModelForCausalLM, SteeringConfig, fit_icv, fit_probe
from hf_icv.models import likelihood
from hf_icv.models.encoding import Encoded
from hf_icv.models.layout import find_layout
from hf_icv.models.runner import Runner
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close, generate, make_tokenizer

SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width hidden_dim "
    "intermediate_size ffn_dim n_inner d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size dim_ff feed_forward_size dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads rotary_dim "
    "zero_expert_num swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank "
    "q_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim state_size mamba_d_state "
    "ssm_state_size global_head_dim hidden_size_per_layer_input mamba_chunk_size chunk_size swa_head_dim",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers pad_token_id",
    128: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_blocks",
    "depth",
)
DEPTH = 4
ONE_TEMPLATE = ProbeConfig(templates="{statement}", layers=[-1])
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
CHANGES = {
    "mamba2": {"num_heads": 8},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_tok": 2, "num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 64, "kv_channels": 8},
    "zaya": {"num_experts_per_tok": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "inkling2_text": {"unpadded_vocab_size": 128},
    "inkling2_loop_text": {"unpadded_vocab_size": 128},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(config):
    """Keyword arguments that rebuild `config` tiny. What it derives from them is left to be derived."""
    defaults = vars(config)
    depth = next((defaults[name] for name in DEPTHS if isinstance(defaults.get(name), int)), None)
    changes = {}
    for name, value in defaults.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = {"model_type": value.model_type} | shrunk(value)
        elif name in DEPTHS:
            changes[name] = DEPTH
        elif isinstance(value, list | tuple) and len(value) == depth and name != "architectures":
            kinds = list(dict.fromkeys(map(str, value)))  # one of each kind of layer, and then the last ones
            firsts = [next(item for item in value if str(item) == kind) for kind in kinds]
            changes[name] = [SMALL.get(name, item) for item in (firsts[:1] * DEPTH + firsts)[-DEPTH:]]
        elif name in SMALL and (isinstance(value, int) or name in ("pad_token_id", "head_dim", "num_key_value_heads")):
            changes[name] = SMALL[name]
        elif name in ("bos_token_id", "eos_token_id") and value is not None:
            changes[name] = 1 if name == "bos_token_id" else 2
        elif name == "is_decoder":
            changes[name] = True
    return changes


def build(model_type):
    config = AutoConfig.for_model(model_type, **shrunk(AutoConfig.for_model(model_type)) | CHANGES.get(model_type, {}))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 60e6:
        raise ValueError(f"still has {size:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    generate(model, INPUTS, 2)
    return model


INPUTS = {
    "input_ids": torch.tensor([[9, 14, 30, 21, 17]]),
    "attention_mask": torch.ones(1, 5, dtype=torch.long),
}


@torch.no_grad()
def check(model):
    """Fit, steer and probe. A refusal is a `ValueError`, and a wrong result an `AssertionError`."""
    tokenizer, layout = make_tokenizer(), find_layout(model)
    pairs = [("A prompt that all share, and is long enough to pack: ", *pair) for pair in PAIRS]
    vector, alone = fit_icv(model, tokenizer, pairs), fit_icv(model, tokenizer, pairs, batch_size=1)
    for batched, single in zip(vector.directions.values(), alone.directions.values(), strict=True):
        assert (batched - single).norm() <= 2e-3 * single.norm(), "the fit depends on batching"

    plain = generate(model, INPUTS, 4)[1]
    steered = SteeredModelForCausalLM(model, SteeringConfig(strength=3, decay=ExponentialDecay(0.5)), vector)
    sequences, cached = generate(steered, INPUTS, 4)
    tolerance = 1e-4 * float(plain.abs().max())
    assert (cached - plain)[:, 0].abs().max() > 10 * tolerance, "steering does nothing"
    assert torch.equal(generate(steered, INPUTS, 4, steering_strength=0)[1], plain), "strength 0 is not the base"
    assert_close(generate(steered, INPUTS, 4, use_cache=False)[1], cached, tolerance)
    steered.unload()
    assert_close(with_plain_hooks(model, layout.blocks(model), vector, sequences[:, :-1]), cached[:, -1], tolerance)

    ids = INPUTS["input_ids"]
    expected = model(**INPUTS).logits[0, :-1].log_softmax(dim=-1).gather(1, ids[0, 1:, None]).sum()
    with mock.patch.object(likelihood, "_LOGITS_AT_ONCE", 1):  # the head takes one token at a time
        assert_close(likelihood.log_likelihoods(Runner(model), [Encoded(tuple(ids[0].tolist()), 1)])[0], expected, 1e-3)

    with warnings.catch_warnings(action="ignore"):
        probe = fit_probe(model, tokenizer, STATEMENTS[:12], LABELS[:12], config=ONE_TEMPLATE)
    assert probe.score(model, tokenizer, STATEMENTS[:2]).isfinite().all()


def with_plain_hooks(model, blocks, vector, ids):
    """The last logits under the norm rule and the decay of `check`, with hooks of our own."""
    lambdas = 3 * 0.5 ** (torch.arange(ids.shape[1]) - 4).clamp_min(0)[:, None]

    def edit(direction):
        def hook(module, args, output):
            h = output if torch.is_tensor(output) else output[0]
            shifted = h + lambdas * direction
            h.copy_(shifted / shifted.norm(dim=-1, keepdim=True) * h.norm(dim=-1, keepdim=True))

        return hook

    with contextlib.ExitStack() as hooks:
        for block, direction in zip(blocks, vector.directions.values(), strict=True):
            hooks.enter_context(block.register_forward_hook(edit(direction)))
        # Through `generate`, since RoBERTa's family numbers positions differently there than in `forward`.
        return generate(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 1, use_cache=False)[1][:, 0]
