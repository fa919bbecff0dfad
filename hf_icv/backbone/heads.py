"""The Auto classes of transformers that load a model with blocks of text, and which of them suits a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers.models.auto import modeling_auto as auto


@dataclass(frozen=True)
class Head:
    """What a model has on top of its blocks."""

    auto_class: Any
    pipeline_tag: str | None
    classes: Mapping[str, Any] = field(compare=False, repr=False)
    """For each model type, the name of its class with this head, or several."""

    def loads(self, architecture: str | None) -> bool:
        return any(architecture in ([names] if isinstance(names, str) else names) for names in self.classes.values())


IMAGE_TEXT = Head(
    auto.AutoModelForImageTextToText, "image-text-to-text", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
CAUSAL = Head(auto.AutoModelForCausalLM, "text-generation", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SEQ2SEQ = Head(auto.AutoModelForSeq2SeqLM, None, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL = Head(auto.AutoModelForMultimodalLM, "any-to-any", auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
HEADLESS = Head(auto.AutoModel, "feature-extraction", auto.MODEL_MAPPING_NAMES)

GENERATING = (IMAGE_TEXT, CAUSAL, SEQ2SEQ, MULTIMODAL)
FORWARD_ONLY = (
    HEADLESS,
    Head(
        auto.AutoModelForSequenceClassification,
        "text-classification",
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    Head(
        auto.AutoModelForTokenClassification, "token-classification", auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    ),
    Head(auto.AutoModelForQuestionAnswering, None, auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    Head(auto.AutoModelForMaskedLM, "fill-mask", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    Head(auto.AutoModelForTextEncoding, None, auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES),
)
HEADS = (*GENERATING, *FORWARD_ONLY)  # where two load the same class, the first counts


def head_of(architecture: str | None) -> Head | None:
    """The head of a model class, by its name. `None` for a class that is not transformers' own."""
    return next((head for head in HEADS if head.loads(architecture)), None)


def generating_head(model_type: str, preferred: Head) -> Head:
    """`preferred`, unless transformers has another way alone to generate with a model of this type."""
    return next((head for head in (preferred, *GENERATING) if model_type in head.classes), preferred)


def head_for_checkpoint(config: Mapping[str, Any]) -> Head:
    """The head that a checkpoint was saved with, from its `config.json`. A bare decoder gets its language model's."""
    model_type, saved = str(config.get("model_type")), head_of(next(iter(config.get("architectures") or ()), None))
    is_encoder = any(model_type in head.classes for head in FORWARD_ONLY if head.pipeline_tag == "fill-mask")
    if saved is None or (saved is HEADLESS and model_type in CAUSAL.classes and not is_encoder):
        return generating_head(model_type, SEQ2SEQ if config.get("is_encoder_decoder") else CAUSAL)
    return saved
