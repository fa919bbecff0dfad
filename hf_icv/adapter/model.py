"""The steered model of each kind, and `get_steered_model`, which chooses among them."""

from collections.abc import Iterable

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.continuous import ContinuousBatching
from hf_icv.adapter.generator import SteeredGenerator
from hf_icv.adapter.wrapper import SteeredBase
from hf_icv.fitting import dose
from hf_icv.fitting.baseline import without_baseline
from hf_icv.fitting.dose import DoseCurve
from hf_icv.fitting.examples import encode_prompts
from hf_icv.models.chat import text_tokenizer
from hf_icv.models.core import Core, Model, Tokenizer, unwrap
from hf_icv.models.encoding import Encoded
from hf_icv.models.heads import CAUSAL, FORWARD_ONLY, IMAGE_TEXT, MULTIMODAL, SEQ2SEQ, Head, head_of
from hf_icv.models.prompts import Prompt
from hf_icv.models.runner import Runner
from hf_icv.models.tasks import task_of
from hf_icv.steering.predictor import Predictor, VerdictDivergence
from hf_icv.steering.vector import SteeringVector


class SteeredModelForCausalLM(ContinuousBatching, SteeredGenerator):
    """A causal LM with steering adapters, which behaves like a `PeftModel`.

    `SteeredModelForCausalLM(model, config, vector, adapter_name="default")` wraps any causal LM. The model
    itself, called directly, stays as it was.
    """

    heads = (CAUSAL,)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        return core.can_generate() and not core.config.is_encoder_decoder


class SteeredModelForSeq2SeqLM(SteeredGenerator):
    """An encoder-decoder, such as T5, whose decoder is steered. Step t of a decay is the decoder's position t."""

    heads = (SEQ2SEQ,)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        return core.can_generate() and (core.config.is_encoder_decoder or SEQ2SEQ.loads(type(core).__name__))


class SteeredModelForImageTextToText(SteeredGenerator):
    """A vision-language model, whose language model is steered at every position, an image's too."""

    heads = (IMAGE_TEXT, MULTIMODAL)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        head = head_of(type(core).__name__)
        return core.can_generate() and (head in cls.heads if head else hasattr(core.config, "vision_config"))


class SteeredModel(SteeredBase):
    """Any other model with blocks of text tokens, such as an encoder or a classifier. It has `forward` alone."""

    heads = FORWARD_ONLY

    @classmethod
    def _head_for(cls, architecture: str | None) -> Head:
        if architecture is not None and head_of(architecture) is None:
            raise ValueError(
                f"The adapter was saved on a {architecture}, which no Auto class that hf_icv knows would load with its "
                "head. Load the base model yourself, and use from_pretrained(model, id)."
            )
        return super()._head_for(architecture)

    def can_generate(self) -> bool:
        return False

    def calibrate(
        self,
        tokenizer: Tokenizer,
        prompts: Iterable[Prompt],
        *,
        target_kl: float | None = None,
        adapter_name: str | None = None,
    ) -> DoseCurve:
        """Set the adapter's `scale` by how far it moves the model's logits, and return what was measured.

        Args:
            prompts: Texts like those that the model will read. Up to 32 are used.
            target_kl: The mean KL(base ‖ steered) of a verdict, in nats. By default, the dose is the one that moves
                a quarter of the probability to other classes.
        """
        adapter = self.steering.roster.pick(adapter_name)
        dose.check_target_kl(target_kl)
        predictor = Predictor(Runner(self.base_model, blocks=adapter.config.blocks), self.steering_hooks)
        texts = encode_prompts(text_tokenizer(tokenizer), prompts, adapter.layout, chat=False, new_tokens=0)
        texts, config = list(dose.spaced(texts, dose.MAX_PROMPTS)), adapter.config
        divergence, whole = VerdictDivergence(predictor, texts), [Encoded(ids, len(ids)) for ids in texts]
        if config.rule == "remove" and config.lacks_scale():
            adapter.take(without_baseline(predictor.runner, adapter.vector, [Encoded(ids, 0) for ids in texts]))
        config.settings, curve = dose.find_dose(divergence, whole, config.settings, adapter.vector, target_kl)
        config.belong_to(adapter.vector)
        config.kl = curve.kl
        return curve


KINDS: list[type[SteeredBase]] = [
    SteeredModelForImageTextToText,
    SteeredModelForSeq2SeqLM,
    SteeredModelForCausalLM,
    SteeredModel,
]
"""The first that takes a model is its kind. Each is registered with the Auto classes of its heads."""


def kind_of(model: Model) -> type[SteeredBase]:
    task_of(model)  # refuses what is no model
    return next(kind for kind in KINDS if kind._takes(unwrap(model)))


def get_steered_model(
    model: Model,
    config: SteeringConfig,
    vector: SteeringVector,
    adapter_name: str = "default",
    *,
    is_trainable: bool = False,
) -> SteeredBase:
    """Wrap any model in the steered class of its kind, as `get_peft_model` does.

    Args:
        is_trainable: Freeze the base and train the vector, so that `Trainer` trains and saves the adapter.
    """
    steered = kind_of(model)(model, config, vector, adapter_name)
    if is_trainable:
        steered.set_requires_grad(adapter_name)
    return steered
