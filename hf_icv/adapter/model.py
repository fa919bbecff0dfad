"""`SteeredModelForCausalLM`: fitting, calibrating and sharing a steered model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from huggingface_hub import CommitInfo
from torch import nn

from hf_icv.adapter import calibration, recipe
from hf_icv.adapter.calibration import DoseCurve
from hf_icv.adapter.config import Recipe, SteeringConfig
from hf_icv.adapter.constant import constant_shift
from hf_icv.adapter.merge import fold_into_biases
from hf_icv.adapter.running import SteeredRunner
from hf_icv.adapter.storage import digest, read_adapter, read_adapter_or_probe, to_artifact
from hf_icv.fitting.demonstrations import LEAD_IN, Pairs, check_pairs, check_texts, encode_pairs
from hf_icv.fitting.fit import Method, fit_icv
from hf_icv.hub.base_model import load_base_model
from hf_icv.hub.fetch import HubOptions, Source, take_hub_options
from hf_icv.hub.format import Artifact
from hf_icv.hub.push import PushOptions, push
from hf_icv.hub.save import check_destination, save
from hf_icv.models.capture import Read
from hf_icv.models.encoding import Prompt
from hf_icv.models.runner import Runner
from hf_icv.reports.report import Report
from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.plan import Tokens
from hf_icv.steering.rules import RuleName
from hf_icv.steering.trial import Divergence, Trial

# What transformers' loaders pass along about the adapter's own repo.
_LOADER_KEYWORDS = ("_from_auto", "_from_pipeline", "adapter_kwargs", "code_revision", "proxies")


class SteeredModelForCausalLM(SteeredRunner):
    """A causal LM with steering adapters, which behaves like a `PeftModel`.

    `SteeredModelForCausalLM(model, config, vector, adapter_name="default")` wraps any causal LM. The model
    itself, called directly, stays as it was.
    """

    config_class = SteeringConfig

    @classmethod
    def from_demonstrations(
        cls,
        model: nn.Module,
        tokenizer: Any,
        pairs: Pairs | None = None,
        *,
        prompts: Iterable[Prompt] | None = None,
        sources: Iterable[str] | None = None,
        targets: Iterable[str] | None = None,
        method: Method | None = None,
        read: Read = "mean",
        rule: RuleName = "add",
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        target_kl: float | None = None,
        batch_size: int | None = None,
        blocks: str | None = None,
        seed: int = 0,
        distributed: bool = True,
    ) -> Self:
        """Fit a vector, calibrate it and wrap the model, by the recipe that measured best.

        Each keyword overrides one choice of the recipe, and means what it does in `fit_icv`, `SteeringConfig`
        or `calibrate`. The defaults may improve between releases; a saved adapter keeps its own values.

        Args:
            pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys.
            prompts: To calibrate on. By default the pairs' prompts, or else a neutral set.
            method: `"preference"` for pairs, and `"mean"` for unpaired `sources` and `targets`.
        """
        config = SteeringConfig(rule=rule, tokens=tokens, decay=decay, blocks=blocks)
        calibration.check_target_kl(target_kl)
        plan = recipe.choose(model, tokenizer, pairs, prompts, method, read, layers, blocks)
        if sources is not None and targets is not None:
            sources, targets = check_texts(sources, "sources"), check_texts(targets, "targets")
        vector = fit_icv(
            model,
            tokenizer,
            plan.pairs,
            sources=sources,
            targets=targets,
            method=plan.method,
            read=read,
            layers=plan.layers,
            batch_size=batch_size,
            blocks=blocks,
            lead_in=plan.lead_in,
            seed=seed,
            distributed=distributed,
        )
        config.layers = plan.layers
        count = len(plan.pairs or list(targets or ()))
        config.recipe = Recipe(method=plan.method, read=read, examples=count, chat=plan.chat, seed=seed)
        steered = cls(model, config, vector)
        steered.calibrate(
            tokenizer, plan.prompts, target_kl=target_kl, pairs=plan.pairs, chat=plan.chat, batch_size=batch_size
        )
        return steered

    def calibrate(
        self,
        tokenizer: Any,
        prompts: Iterable[Prompt],
        *,
        target_kl: float | None = None,
        pairs: Pairs | None = None,
        adapter_name: str | None = None,
        chat: bool = True,
        batch_size: int | None = None,
    ) -> DoseCurve:
        """Set the adapter's `scale` by how far it moves the model at strength 1, and return what was measured.

        Args:
            prompts: The base model continues up to 32 of them, with a fixed seed.
            target_kl: The mean KL(base ‖ steered) over those continuations, in nats a token. By default,
                the dose is one that keeps text fluent, which is 0.3 to 1.3 nats for most vectors.
            pairs: Unless `target_kl` is given, the dose rises from there if that makes their targets much likelier.
            chat: Whether a chat model takes string prompts as users' messages, and not as text to continue.
        """
        slot = self._slot(self._only_active(adapter_name))
        calibration.check_target_kl(target_kl)
        runner = Runner(self.base_model, batch_size=batch_size, blocks=self._blocks)
        runner.repeated = True
        context, new_tokens = runner.layout.context, calibration.CONTINUATION_TOKENS
        encoded = calibration.encode_prompts(tokenizer, prompts, context, chat=chat, new_tokens=new_tokens)
        targets = []
        if pairs is not None and target_kl is None:
            both = encode_pairs(tokenizer, check_pairs(pairs), context, LEAD_IN, end_turn=True)
            targets = [target for _, target in calibration.spaced(both, calibration.MAX_TARGETS)]
        texts = calibration.sample_continuations(runner, calibration.spaced(encoded, calibration.MAX_PROMPTS))
        divergence = Divergence(Trial(runner, self._live_runtime(), slot.config.rule), texts)
        shift = slot.shift(torch.ones(1, dtype=torch.float32, device=runner.device))
        curve = calibration.find_scale(divergence, shift, target_kl, targets)
        slot.config.scale = curve.scale
        slot.config.kl = curve.kl
        return curve

    def attach_evaluation(self, report: Report, *, samples: bool = False, adapter_name: str | None = None) -> None:
        """Put `evaluate`'s figures on the adapter's card, and with `samples` some prompts and outputs too.

        They are saved and pushed with the adapter for as long as its vector and settings stay the same.
        """
        slot = self._slot(self._only_active(adapter_name))
        if report.adapter != digest(slot.config, slot.vector, slot.steered_layers()):
            raise ValueError("The report is of another adapter, or of other settings. Evaluate this one again.")
        slot.config.evaluation = report.for_card(samples=samples)

    def merge_and_unload(self) -> Any:
        """Fold the active adapters into the base model's MLP output biases, and return that plain model.

        It saves and loads without this package. Whatever would not be exact is refused, and changes nothing.
        """
        self._live_runtime()
        slots = map(self._slot, self._active)
        shift = constant_shift([(slot.config, slot.vector) for slot in slots], "Merging")
        fold_into_biases(self.base_model, self._layout, shift.directions)
        return self.unload()

    @classmethod
    def from_pretrained(
        cls,
        model: nn.Module | str | os.PathLike[str],
        model_id: str | os.PathLike[str] | None = None,
        adapter_name: str = "default",
        *,
        config: SteeringConfig | None = None,
        **kwargs: Any,
    ) -> Self:
        """`from_pretrained(id)` loads an adapter and its base; `from_pretrained(model, id)` attaches one.

        Args:
            config: Replaces the stored config. Keywords such as `strength=` replace one setting.
            revision, subfolder: Where the adapter is, within its repo.
            token, cache_dir, local_files_only, force_download: For the adapter and its base.
            kwargs: For loading the base model, such as `dtype` and `device_map`. `dtype` defaults to the one
                that the adapter was fitted in.
        """
        attach = isinstance(model, nn.Module)
        name = model_id if attach else model
        if attach == (model_id is None) or not isinstance(name, str | os.PathLike):
            raise TypeError("Call from_pretrained(id) to load the base model too, or from_pretrained(model, id).")
        for keyword in _LOADER_KEYWORDS:
            kwargs.pop(keyword, None)
        source = Source(name, **take_hub_options(kwargs))
        stored, vector = read_adapter(source)
        config = (stored if config is None else config).bound_to(stored.base())
        config.take_overrides(kwargs)
        if not isinstance(model, nn.Module):
            return cls(load_base_model(config.base(), source, **kwargs), config, vector, adapter_name)
        if kwargs:
            raise TypeError(f"{list(kwargs)} cannot apply to a model that is already loaded. Leave them out.")
        return cls(model, config, vector, adapter_name)

    def load_adapter(self, model_id: str | os.PathLike[str], adapter_name: str, **options: Unpack[HubOptions]) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until `set_adapter`."""
        self.add_adapter(adapter_name, *read_adapter_or_probe(Source(model_id, **options)))

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        selected_adapters: Sequence[str] | None = None,
        safe_serialization: bool = True,
    ) -> None:
        """Save the adapters, never the base weights.

        One adapter goes in `folder` itself. Of several, `"default"` or else the first goes there, and each
        other one in a subfolder of its name, whichever are selected.
        """
        if not safe_serialization:
            raise ValueError("hf_icv writes safetensors alone, and no pickle. Leave safe_serialization out.")
        artifacts = self._artifacts(selected_adapters)
        for place in artifacts:
            check_destination(Path(folder, place), "steering")
        for place, artifact in artifacts.items():
            save(artifact, Path(folder, place))

    def push_to_hub(
        self, repo_id: str, *, selected_adapters: Sequence[str] | None = None, **options: Unpack[PushOptions]
    ) -> CommitInfo | None:
        """Upload what `save_pretrained` would write, in one commit.

        The options are `private`, `revision`, `commit_message`, `commit_description`, `create_pr`, `token`,
        and `base_model` for the Hub id of a base that was loaded from a folder.
        """
        return push(self._artifacts(selected_adapters), repo_id, **options)

    def _artifacts(self, names: Sequence[str] | None) -> dict[str, Artifact]:
        names = list(self._slots) if names is None else [names] if isinstance(names, str) else names
        if not names:
            raise ValueError("There is no adapter to save. Add one with add_adapter.")
        slots = {name: self._slot(name) for name in names}
        # Chosen among all adapters, so that saving a selection never puts one in another's place.
        root = "default" if "default" in self._slots else next(iter(self._slots))
        return {
            "" if name == root else name: to_artifact(slot.config, slot.vector, slot.steered_layers())
            for name, slot in slots.items()
        }
