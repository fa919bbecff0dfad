"""The steered model of each kind, and `get_steered_model`, which chooses among them."""

from collections.abc import Iterable

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.storage import read_adapter
from hf_icv.backbone.core import Core, Model, unwrap
from hf_icv.backbone.heads import CAUSAL, FORWARD_ONLY, IMAGE_TEXT, MULTIMODAL, SEQ2SEQ, Head, head_of
from hf_icv.backbone.tasks import task_of
from hf_icv.fit.calibration import Calibration, check_target_kl, divergence_on
from hf_icv.fit.examples import encode_prompts
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.vector import SteeringVector
from hf_icv.model.continuous import ContinuousBatching
from hf_icv.model.fitting import Fittable
from hf_icv.model.generator import SteeredGenerator
from hf_icv.model.wrapper import SteeredBase
from hf_icv.passes.runner import Runner
from hf_icv.runtime.predictor import Predictor
from hf_icv.store.fetch import Source
from hf_icv.store.loading import load_base
from hf_icv.tokens.chat import text_tokenizer, with_template_kwargs
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer


class SteeredModelForCausalLM(ContinuousBatching, SteeredGenerator):
    """A causal language model with steering adapters, which behaves like a `PeftModel`.

    The constructor wraps `model` with one active adapter. The wrapper takes any attribute that it lacks from that base
    model, which is also available as `base_model`. Calling the base model directly gives unsteered output.

    PEFT's other names, such as `peft_config` and `merge_adapter`, raise an error that says what to use instead. If the
    base model has a LoRA, they refer to that LoRA.
    """

    heads = (CAUSAL,)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        return core.can_generate() and not core.config.is_encoder_decoder


class SteeredModelForSeq2SeqLM(SteeredGenerator):
    """An encoder-decoder, such as T5, whose decoder is steered. A decay counts the decoder's positions.

    It has the members of `SteeredModelForCausalLM`, except those for continuous batching.
    """

    heads = (SEQ2SEQ,)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        return core.can_generate() and (core.config.is_encoder_decoder or SEQ2SEQ.loads(type(core).__name__))


class SteeredModelForImageTextToText(SteeredGenerator):
    """A vision-language model, whose language model is steered at every position, including an image's.

    It has the members of `SteeredModelForCausalLM`, except those for continuous batching.
    """

    heads = (IMAGE_TEXT, MULTIMODAL)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        head = head_of(type(core).__name__)
        return core.can_generate() and (head in cls.heads if head else hasattr(core.config, "vision_config"))


class SteeredModel(Fittable):
    """A steered model that does not generate text, such as an encoder or a classifier.

    It has the members of `SteeredModelForCausalLM`, except `from_instruction` and those that generate.
    """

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
        """Always `False`, even if the base model can."""
        return False

    def calibrate(
        self,
        tokenizer: Tokenizer,
        prompts: Iterable[Prompt],
        *,
        target_kl: float | None = None,
        adapter_name: str | None = None,
    ) -> Calibration:
        """Set the adapter's `scale` from how much it changes the model's predictions, and return the measurements.

        Args:
            prompts: Texts of every class, like those that the model will read. Up to 32 are used.
            target_kl: The mean KL(base ‖ steered) of a prediction, in nats. By default, the scale is the one that moves
                a quarter of the probability to other classes.
        """
        adapter = self.steering.snapshot.pick(adapter_name)
        check_target_kl(target_kl)
        predictor = Predictor(Runner(self.base_model, blocks=adapter.config.blocks), self.steering_hooks)
        texts = encode_prompts(text_tokenizer(tokenizer), prompts, adapter.layout, chat=False, new_tokens=0)
        return self._calibrate(adapter, divergence_on(predictor, texts, generates=False), target_kl)


KINDS: list[type[Fittable]] = [
    SteeredModelForImageTextToText,
    SteeredModelForSeq2SeqLM,
    SteeredModelForCausalLM,
    SteeredModel,
]
"""The first that takes a model is its kind. Each is registered with the Auto classes of its heads."""


def kind_of(model: Model) -> type[Fittable]:
    task_of(model)  # refuses what is no model
    return next(kind for kind in KINDS if kind._takes(unwrap(model)))


def get_steered_model(
    model: Model,
    config: SteeringConfig,
    vector: SteeringVector | Intervention,
    adapter_name: str = "default",
    *,
    is_trainable: bool = False,
) -> SteeredBase:
    """Wrap any model in the steered class that suits it, as `get_peft_model` does.

    Args:
        is_trainable: Freeze the base model and train the vector, so that `Trainer` trains and saves the adapter.
    """
    steered = kind_of(model)(model, config, vector, adapter_name)
    if is_trainable:
        steered.set_requires_grad(adapter_name)
    return steered


def load_adapter(
    name: str, revision: str | None, model: str | None, device: str, dtype: str, *, allow_other_model: bool = False
) -> tuple[SteeredGenerator, Tokenizer]:
    """`model` names another base than the stored one."""
    source = Source(name, revision=revision)
    config, intervention = read_adapter(source)
    config.allow_other_model = allow_other_model
    base, tokenizer = load_base(config.base(), source, model, device, dtype)
    steered = get_steered_model(base, config, intervention)
    if not isinstance(steered, SteeredGenerator):
        raise ValueError(f"The base of {name} is a {type(base).__name__}, which writes no text. Use it from Python.")
    return steered, with_template_kwargs(tokenizer, config.chat_template_kwargs)
