"""Build any of transformers' text models tiny, by shrinking its default config, and put it through its paces."""

import contextlib
import re
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from hf_icv import ExponentialDecay, ProbeConfig, SteeringConfig, fit_icv, fit_probe, get_steered_model
from hf_icv.backbone.layout import find_layout
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded
from tests.support.limits import logits_at_once
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close, generate, make_tokenizer

SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width hidden_dim "
    "intermediate_size ffn_dim n_inner d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size dim_ff feed_forward_size dense_intermediate_size "
    "d_ff out_hidden_size projection_dim mlp_dim vision_output_dim encoder_hidden_size pooler_hidden_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads rotary_dim "
    "zero_expert_num swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads "
    "num_encoder_attention_heads num_decoder_attention_heads",
    8: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank "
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
    "num_decoder_layers",
    "num_encoder_layers",
    "num_blocks",
    "depth",
)
DEPTH = 4
MULTIMODAL_ROPE = r"mrope_section|(qwen2(_5)?_vl|glm4v(_moe)?|glm_ocr|paddleocr_vl)_text"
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
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "chameleon": {"vocabulary_map": {"<image>": 120}},
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "florence2": {"vision_config": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4}},
    "glm4v_moe": {"text_config": {"partial_rotary_factor": 1.0}},
}


def shrunk(config, causal=True):
    """Keyword arguments that rebuild `config` tiny. What it derives from them is left to be derived."""
    defaults = vars(config)
    depth = next((defaults[name] for name in DEPTHS if isinstance(defaults.get(name), int)), None)
    changes = {}
    for name, value in defaults.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = {"model_type": value.model_type} | shrunk(value, causal)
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
        elif name == "is_decoder" and causal:
            changes[name] = True
        elif not causal and name.endswith("_token_id") and isinstance(value, int) and value >= SMALL["vocab_size"]:
            changes[name] = 110 + len(changes) % 16  # above the tokenizer's
        elif not causal and name == "rope_parameters" and re.search(MULTIMODAL_ROPE, f"{config.model_type} {value}"):
            changes[name] = value | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return changes


def build(model_type, auto_class=AutoModelForCausalLM):
    causal = auto_class is AutoModelForCausalLM
    changes = shrunk(AutoConfig.for_model(model_type), causal)
    for name, value in CHANGES.get(model_type, {}).items():
        is_part = isinstance(changes.get(name), dict) and name != "attn_config"
        changes[name] = changes[name] | value if is_part else value
    config = AutoConfig.for_model(model_type, **changes)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > 60e6:
        raise ValueError(f"still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    try:
        if model.can_generate():
            model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
            if config.is_encoder_decoder:
                model.generation_config.update(decoder_start_token_id=1)
            generate(model, INPUTS, 2)
        else:
            output_of(model)
    except Exception as error:
        if not re.search(NEEDS_MORE_THAN_TEXT, str(error)):  # then the fault is in the shrinking
            raise
    return model


NEEDS_MORE_THAN_TEXT = r"pixel_values|flattened_patches|[Bb]box|input_features|'state'|no `input_ids` are provided"
INPUTS = {
    "input_ids": torch.tensor([[9, 14, 30, 21, 17]]),
    "attention_mask": torch.ones(1, 5, dtype=torch.long),
}


def output_of(model, **options):
    """The first output for a text that ends as classifiers want it to."""
    end = getattr(model.config, "eos_token_id", None)
    ids = torch.cat([INPUTS["input_ids"], torch.tensor([[end if isinstance(end, int) else 2]])], dim=1)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder, **options)[0]


@torch.no_grad()
def check(model):
    """Fit, steer and probe. A refusal is a `ValueError`, and a wrong result an `AssertionError`."""
    tokenizer, layout = make_tokenizer(), find_layout(model)
    assert not re.search(r"vis[iu]|audio|image|qformer", layout.path), f"{layout.path} is no stack of text"
    assert "decoder" in layout.path or not model.config.is_encoder_decoder, f"{layout.path} is not the decoder's"
    pairs = [("A prompt that all share, and is long enough to pack: ", *pair) for pair in PAIRS]
    vector, alone = fit_icv(model, tokenizer, pairs), fit_icv(model, tokenizer, pairs, batch_size=1)
    for batched, single in zip(vector.directions.values(), alone.directions.values(), strict=True):
        assert (batched - single).norm() <= 2e-3 * single.norm(), "the fit depends on batching"
    (check_generation if model.can_generate() else check_forward)(model, layout.blocks(model), vector)
    if not model.config.is_encoder_decoder:
        with warnings.catch_warnings(action="ignore"):
            probe = fit_probe(model, tokenizer, STATEMENTS[:12], LABELS[:12], config=ONE_TEMPLATE)
        assert probe.score(model, tokenizer, STATEMENTS[:2]).isfinite().all()


def check_forward(model, blocks, vector):
    plain, steered = output_of(model), get_steered_model(model, SteeringConfig(strength=3), vector)
    output, tolerance = output_of(steered), 1e-4 * float(plain.abs().max())
    assert (output - plain).abs().max() > 10 * tolerance, "steering does nothing"
    assert torch.equal(output_of(steered, steering_strength=0), plain), "strength 0 is not the base"
    steered.unload()
    with plain_hooks(blocks, vector, 3):
        assert_close(output_of(model), output, tolerance)


def check_generation(model, blocks, vector):
    def with_types(inputs, prompt=5):
        """PaliGemma's processor tells it which tokens are the prompt."""
        types = (torch.arange(inputs["input_ids"].shape[1]) >= prompt).long()[None]
        return inputs | {"token_type_ids": types} if model.config.model_type == "paligemma" else inputs

    prompt = with_types(INPUTS)
    plain = generate(model, prompt, 4)[1]
    steered = get_steered_model(model, SteeringConfig(strength=3, decay=ExponentialDecay(0.5)), vector)
    sequences, cached = generate(steered, prompt, 4)
    tolerance = 1e-4 * float(plain.clamp_min(-1e4).abs().max())  # some rule out their image tokens
    assert (cached - plain)[:, 0].abs().max() > 10 * tolerance, "steering does nothing"
    assert torch.equal(generate(steered, prompt, 4, steering_strength=0)[1], plain), "strength 0 is not the base"
    assert_close(generate(steered, prompt, 4, use_cache=False)[1], cached, tolerance)
    steered.unload()

    ids, seq2seq = sequences[:, :-1], model.config.is_encoder_decoder
    inputs = (
        INPUTS | {"decoder_input_ids": ids} if seq2seq else {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    )
    steps = (torch.arange(ids.shape[1]) - (ids.shape[1] - 4)).clamp_min(0)
    # Through `generate`, since RoBERTa's family numbers positions differently there than in `forward`.
    with plain_hooks(blocks, vector, 3 * 0.5 ** steps[:, None]):
        assert_close(generate(model, with_types(inputs), 1, use_cache=False)[1][:, 0], cached[:, -1], tolerance)

    ids = INPUTS["input_ids"][0].tolist()
    answer = torch.tensor([[1, *ids[1:]] if seq2seq else ids])
    inputs = {"input_ids": INPUTS["input_ids"], "decoder_input_ids": answer} if seq2seq else INPUTS
    expected = model(**with_types(inputs, 1)).logits[0, :-1].log_softmax(dim=-1).gather(1, answer[0, 1:, None]).sum()
    text = Encoded((*ids, *ids[1:]), len(ids)) if seq2seq else Encoded(tuple(ids), 1)
    with logits_at_once(1):  # the head takes one token at a time
        assert_close(log_likelihoods(Runner(model), [text])[0], expected, 1e-3)


@contextlib.contextmanager
def plain_hooks(blocks, vector, lambdas):
    """The norm rule, with hooks of our own."""

    def edit(direction):
        def hook(module, args, output):
            h = output if torch.is_tensor(output) else output[0]
            shifted = h + lambdas * direction
            h.copy_(shifted / shifted.norm(dim=-1, keepdim=True) * h.norm(dim=-1, keepdim=True))

        return hook

    with contextlib.ExitStack() as hooks:
        for layer, direction in vector.directions.items():
            hooks.enter_context(blocks[layer].register_forward_hook(edit(direction)))
        yield
