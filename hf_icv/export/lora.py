"""A plain PEFT LoRA that stands in for a constant shift.

At each block's last linear map, B is the shift, and A is a row a such that a · x ≈ 1 for whatever input x the map gets.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import Model, unwrap
from hf_icv.backbone.devices import send
from hf_icv.backbone.hooks import Editor, hooked
from hf_icv.backbone.identity import Base
from hf_icv.backbone.layout import output_projection
from hf_icv.backbone.modes import evaluating
from hf_icv.fit.examples import encode_prompts
from hf_icv.fit.prompts import NEUTRAL_PROMPTS, pool
from hf_icv.interventions.vector import SteeringVector
from hf_icv.maths.solvers import constant_reader
from hf_icv.model.kinds import get_steered_model
from hf_icv.model.wrapper import SteeredBase
from hf_icv.passes.capture import by_layer
from hf_icv.passes.generation import continue_greedily, continue_prompts, decoding
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.quality import warn_of_quality
from hf_icv.runtime.predictor import Divergence, predicting
from hf_icv.runtime.settings import Settings
from hf_icv.store.card import render_card, write_card
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

_HELD_OUT_EVERY = 8
_GOOD_ENOUGH = 0.1
_NEW_TOKENS = 32
_FEWEST_PROMPTS = 8
_SAMPLES = 2  # of each opening, or three times that if there are no chats


@dataclass(frozen=True)
class LoraFidelity:
    """How close an exported LoRA is to the adapter, on text that it was not fitted on."""

    kl: float
    """The LoRA's KL divergence from the steered model, in nats per token."""
    base_kl: float
    """The same for the base model."""
    tokens: int
    """The number of tokens that were compared."""

    @property
    def share(self) -> float:
        """`kl` divided by `base_kl`. 0 means that the LoRA is exact, and 1 that it is no better than no LoRA."""
        return self.kl / max(self.base_kl, 1e-12)

    def __str__(self) -> str:
        return (
            f"On {self.tokens:,} tokens that it was not solved on, the LoRA is {self.kl:.4f} nats a token from the "
            f"steered model, which is {self.share:.1%} of the base model's {self.base_kl:.3f}."
        )


def write_loras(
    shift: SteeringVector,
    config: SteeringConfig,
    model: Model,
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt] | None,
    folders: Mapping[float, Path],
) -> dict[float, LoraFidelity]:
    """One for each multiple of the shift, from one solve. `config` says what it was made for."""
    runner, core = Runner(model, blocks=config.blocks, repeated=True), unwrap(model)
    if model is not core or not core.can_generate():
        raise ValueError(
            "A LoRA is exported for a plain model that writes text. Merge any LoRA that the base has first."
        )
    # TGI drops a LoRA that lacks any block, so one that is not steered gets zeros.
    names = [output_projection(core, runner.layout, layer, "no LoRA") for layer in range(runner.layout.depth)]
    maps = {layer: core.get_submodule(names[layer]) for layer in shift.directions}

    steered = get_steered_model(model, SteeringConfig(rule="add", blocks=config.blocks), shift)
    try:
        texts = sample_texts(steered, tokenizer, prompts, replies=bool(config.recipe and config.recipe.chat))
        held_out = texts[::_HELD_OUT_EVERY]
        readers = _solve(Runner(steered, blocks=config.blocks), maps, [text for text in texts if text not in held_out])
    finally:
        steered.unload()
    found = {}
    for strength, folder in folders.items():
        scaled = shift * strength
        factors = {layer: (readers[layer], direction) for layer, direction in scaled.directions.items()}
        found[strength] = fidelity = _measure(runner, scaled, maps, factors, held_out)
        if not fidelity.share <= _GOOD_ENOUGH:
            warn_of_quality(f"This LoRA is a poor stand-in. {fidelity} Give more prompts, or serve the adapter.")
        _save(core, names, factors, config.base(), folder)
        metadata = {"library_name": "peft", "tags": ["lora", "hf_icv"]}
        card = render_card("lora.md", config.base(), metadata, config=config, fidelity=fidelity, strength=strength)
        (folder / "README.md").write_text(write_card(card, ""), encoding="utf-8")
    return found


def check_strengths(strengths: Iterable[float]) -> list[float]:
    checked = list(map(float, strengths))
    if not checked or not all(0 < abs(each) < math.inf for each in checked):
        raise ValueError(f"strengths must be finite numbers other than 0, which is the base model, not {checked}.")
    return list({subfolder_of(each): each for each in checked}.values())


def subfolder_of(strength: float) -> str:
    return f"strength_{strength:g}"


def _solve(runner: Runner, maps: Mapping[int, nn.Module], texts: Sequence[Encoded]) -> dict[int, Tensor]:
    """Each map's row of A, from its inputs in the steered model. A beginning that texts share counts once."""
    owners: dict[tuple[int, ...], tuple[int, int]] = {}
    for member, text in enumerate(texts):
        for end in range(len(text.ids)):
            owners.setdefault(text.ids[: end + 1], (member, end))
    wanted = set(owners.values())

    def read(batch: Batch) -> Tensor:
        places = zip(batch.members, batch.slots, strict=True)
        slots = [slot for member, path in places for end, slot in enumerate(path) if (member, end) in wanted]
        chosen, inputs = send(slots, runner.device).long(), []

        def keep(layer: int, args: Any, output: Tensor) -> None:
            inputs.append(args[0].flatten(0, -2)[chosen.to(output.device)].to(runner.home, torch.float32))

        with hooked(Editor(keep), maps):
            runner.read_blocks(batch, [max(maps)], lambda hidden: hidden[:0])
        return torch.stack(inputs, dim=1)[:, None]

    def chunks() -> Iterator[Tensor]:
        with evaluating(runner.model), progress(total=len(texts), desc="Reading activations", unit="text") as bar:
            for batch, found in runner.map(read, texts):
                bar.update(len(batch.members))
                yield found

    if len(widths := {_width(module) for module in maps.values()}) > 1:
        raise ValueError("This model's blocks have MLPs of different widths, which a LoRA export does not handle.")
    with by_layer(chunks(), (len(wanted), 1, len(maps), widths.pop()), runner.home) as stored:
        solving = zip(progress(maps, desc="Solving", unit="layer"), stored, strict=True)
        return {layer: constant_reader(x[:, 0]).float().cpu() for layer, x in solving}


def _measure(
    runner: Runner,
    shift: SteeringVector,
    maps: Mapping[int, nn.Module],
    factors: Mapping[int, tuple[Tensor, Tensor]],
    texts: Sequence[Encoded],
) -> LoraFidelity:
    def add(layer: int, args: Any, output: Tensor) -> Tensor:
        a, b = factors[layer]
        x: Tensor = args[0]
        return output + (x @ a.to(x))[..., None] * b.to(output)  # in the model's dtype, as a server does it

    with predicting(runner) as predictor:
        divergence = Divergence(predictor, texts, predictor.edit(Settings(rule="add"), shift))
        with hooked(Editor(add), maps):
            kl = divergence(None).kl
        return LoraFidelity(kl, divergence(None).kl, sum(len(text.own) for text in texts))


def _save(
    core: nn.Module, names: Sequence[str], factors: Mapping[int, tuple[Tensor, Tensor]], base: Base, folder: Path
) -> None:
    from peft import LoraConfig

    tensors: dict[str, Tensor] = {}
    for layer, name in enumerate(names):
        zeros = torch.zeros(_width(core.get_submodule(name))), torch.zeros(base.signature.hidden_size)
        a, b = factors.get(layer, zeros)
        tensors |= {
            f"base_model.model.{name}.lora_A.weight": a[None],
            f"base_model.model.{name}.lora_B.weight": b[:, None],
        }
    LoraConfig(
        task_type="CAUSAL_LM",
        r=1,
        lora_alpha=1,
        target_modules=_shortest_names(core, names),
        fan_in_fan_out=not isinstance(core.get_submodule(names[0]), nn.Linear),
        base_model_name_or_path=base.base_model_name_or_path,
        revision=base.base_revision,
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def _shortest_names(core: nn.Module, names: Sequence[str]) -> list[str]:
    """Endings that match these modules and no others. Servers know "down_proj", and not every one knows a path."""
    everything = [f".{name}" for name, _ in core.named_modules()]
    for parts in (1, 2):
        endings = sorted({".".join(name.split(".")[-parts:]) for name in names})
        if sum(name.endswith(tuple(f".{ending}" for ending in endings)) for name in everything) == len(names):
            return endings
    return list(names)


def _width(projection: Any) -> int:
    """Of its input. GPT-2's Conv1D has another name for that."""
    return int(getattr(projection, "in_features", None) or projection.nx)


def sample_texts(
    steered: SteeredBase, tokenizer: Tokenizer, prompts: Iterable[Prompt] | None, *, replies: bool
) -> list[Encoded]:
    """Replies to the practice pool and continuations of neutral openings, or else of `prompts`, as `replies` says."""
    runner, chats = Runner(steered, blocks=steered.steering.layout.path), has_chat_template(tokenizer)

    def encoded(given: Iterable[Prompt], chat: bool) -> list[tuple[int, ...]]:
        return encode_prompts(tokenizer, given, runner.layout, chat=chat, new_tokens=_NEW_TOKENS)

    def sampled(contexts: list[tuple[int, ...]]) -> list[Encoded]:
        return continue_prompts(steered, contexts, max_new_tokens=_NEW_TOKENS, **decoding(1.0))

    if prompts is not None:
        if len(contexts := list(dict.fromkeys(encoded(prompts, replies)))) < _FEWEST_PROMPTS:
            raise ValueError(f"A LoRA needs at least {_FEWEST_PROMPTS} different prompts, and a hundred work well.")
        return sampled(contexts)
    texts = sampled(encoded(NEUTRAL_PROMPTS, False) * _SAMPLES * (1 if chats else 3))
    if chats and (questions := pool(tokenizer, runner.layout, "short", _NEW_TOKENS)):
        texts += continue_greedily(runner, encoded(questions, True), _NEW_TOKENS, "Writing sample replies")
    return texts
