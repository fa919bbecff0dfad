"""`SteeredModelForCausalLM`: fitting, calibrating and sharing a steered model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from huggingface_hub import CommitInfo
from torch import nn

from hf_icv.adapter import calibration
from hf_icv.adapter.calibration import DoseCurve
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.running import SteeredRunner
from hf_icv.adapter.storage import read_adapter, read_adapter_or_probe, to_artifact
from hf_icv.hub.base_model import load_base_model
from hf_icv.hub.fetch import HubOptions, Source, take_hub_options
from hf_icv.hub.format import Artifact
from hf_icv.hub.push import PushOptions, push
from hf_icv.hub.save import check_destination, save
from hf_icv.icv.demonstrations import Pairs
from hf_icv.models.encoding import Prompt
from hf_icv.models.runner import Runner
from hf_icv.steering.trial import Trial

# What transformers' loaders pass along about the adapter's own repo.
_LOADER_KEYWORDS = ("_from_auto", "_from_pipeline", "adapter_kwargs", "code_revision", "proxies")


class SteeredModelForCausalLM(SteeredRunner):
    """A causal LM with steering adapters, which behaves like a `PeftModel`.

    `SteeredModelForCausalLM(model, config, vector, adapter_name="default")` wraps any causal LM. The model
    itself, called directly, stays as it was.
    """

    config_class = SteeringConfig

    def calibrate(
        self,
        tokenizer: Any,
        prompts: Iterable[Prompt],
        *,
        target_kl: float = calibration.DEFAULT_KL,
        pairs: Pairs | None = None,
        adapter_name: str | None = None,
        chat: bool = True,
        batch_size: int | None = None,
    ) -> DoseCurve:
        """Set the adapter's `scale` so that strength 1 moves the model by `target_kl` nats a token."""
        slot = self._slot(self._only_active(adapter_name))
        calibration.check_target_kl(target_kl)
        runner = Runner(self.base_model, batch_size=batch_size, blocks=self._blocks)
        new_tokens = calibration.CONTINUATION_TOKENS
        encoded = calibration.encode_prompts(
            tokenizer, prompts, runner.layout.context, chat=chat, new_tokens=new_tokens
        )
        texts = calibration.sample_continuations(runner, encoded, new_tokens)
        trial = Trial(runner, self._live_runtime(), slot.config.rule)
        shift = slot.shift(torch.ones(1, dtype=torch.float32, device=runner.device))
        curve = calibration.find_scale(trial, shift, texts, target_kl)
        slot.config.scale = curve.scale
        slot.config.kl = curve.kl
        return curve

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
            raise TypeError(
                "Call from_pretrained(id) to load the base model too, or from_pretrained(model, id)."
            )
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

    def load_adapter(
        self, model_id: str | os.PathLike[str], adapter_name: str, **options: Unpack[HubOptions]
    ) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until `set_adapter`."""
        self.add_adapter(adapter_name, *read_adapter_or_probe(Source(model_id, **options)))

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, selected_adapters: Sequence[str] | None = None
    ) -> None:
        """Save the adapters, never the base weights.

        One adapter goes in `folder` itself. Of several, `"default"` or else the first goes there, and each
        other one in a subfolder of its name.
        """
        artifacts = self._artifacts(selected_adapters)
        for place, artifact in artifacts.items():
            check_destination(artifact, Path(folder, place))
        for place, artifact in artifacts.items():
            save(artifact, Path(folder, place))

    def push_to_hub(
        self, repo_id: str, *, selected_adapters: Sequence[str] | None = None, **options: Unpack[PushOptions]
    ) -> CommitInfo:
        """Upload what `save_pretrained` would write, in one commit.

        The options are `private`, `revision`, `commit_message`, `commit_description`, `create_pr`, `token`,
        and `base_model` for the Hub id of a base that was loaded from a folder.
        """
        return push(self._artifacts(selected_adapters), repo_id, **options)

    def _artifacts(self, names: Sequence[str] | None) -> dict[str, Artifact]:
        names = list(self._slots) if names is None else [names] if isinstance(names, str) else names
        if not names:
            raise ValueError("There is no adapter to save. Add one with add_adapter.")
        artifacts = {}
        for name in sorted(names, key=lambda name: name != "default"):
            slot = self._slot(name)
            artifacts[name if artifacts else ""] = to_artifact(
                slot.config, slot.vector, slot.steered_layers()
            )
        return artifacts
