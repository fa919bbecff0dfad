"""Tiny random models, and a character-level tokenizer for them."""

import csv
import string
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<user>", "<assistant>", "<system>"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *string.printable[:97]])}
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}>{{ message.content | trim }}</s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WIDTH, DEPTH = 32, 3

PAIRS = [
    ("It was dreadful.", "It was delightful."),
    ("Bad.", "Good!"),
    ("The soup was cold and late.", "The soup was hot."),
    ("I hate it", "I love it a great deal"),
    ("No", "Yes"),
]
STATEMENTS = [f"{a} > {b}." for a in range(6) for b in range(6) if a != b]
LABELS = [int(a > b) for a in range(6) for b in range(6) if a != b]


def make_tokenizer(*, chat=False, pad=True, bos=False, eos=False, **options):
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> " * bos + "$A" + " </s>" * eos, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<pad>" if pad else None,
        chat_template=CHAT_TEMPLATE if chat else None,
        **{"padding_side": "left"} | options,
    )


def make_model(model_type="llama", seed=0, **changes):
    settings = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large enough for attention and positions to matter
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes)).eval()


def make_vector(seed=0, layers=range(DEPTH), width=WIDTH):
    generator = torch.Generator().manual_seed(seed)
    return SteeringVector({layer: torch.randn(width, generator=generator) for layer in layers})


def steer(model, seed=0, **settings):
    return SteeredModelForCausalLM(model, SteeringConfig(**settings), make_vector(seed))


def generate(model, inputs, new_tokens=6, **options):
    """The sequences, and the logits of each new token as [rows, new tokens, vocabulary]."""
    output = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **{"do_sample": False} | options,
    )
    return output.sequences, torch.stack(output.logits, dim=1)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)


def assert_differs(first, second):
    assert (first - second).abs().max() > 0.01


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
