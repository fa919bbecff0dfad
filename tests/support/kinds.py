"""A tiny model of each kind that is no causal LM, with what it needs to run."""

import torch
import transformers
from PIL import Image

from tests.support import zoo
from tests.support.tiny import make_tokenizer

PARTS_TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}>{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PICTURE = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")
QUESTION = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": "What?"}]}]


def make_t5():
    model = zoo.build("t5", transformers.AutoModelForSeq2SeqLM)
    model.config.decoder_start_token_id = 1
    return model, make_tokenizer(eos=True, padding_side="right")


def make_bert(auto_class=transformers.AutoModelForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=128, initializer_range=0.2, **sizes)
    return auto_class.from_config(config).eval(), make_tokenizer(bos=True, eos=True, padding_side="right")


def make_llava():
    """Its vision tower is as deep and as wide as its language model, so only the right choice passes."""
    tokenizer = make_tokenizer(extra_special_tokens={"image_token": "<image>"})
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 32}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(
            vocab_size=128, initializer_range=0.2, eos_token_id=None, pad_token_id=0, **sizes
        ),
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=PARTS_TEMPLATE,
    )
    return transformers.LlavaForConditionalGeneration(config).eval(), processor


def about_the_picture(processor):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(QUESTION, **options)


def saved(folder, model, tokenizer):
    """The same model, as one that was loaded from a folder."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return type(model).from_pretrained(folder), tokenizer
