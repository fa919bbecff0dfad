"""Merge `"remove"` adapters into a model's weights, so that nothing writes along their directions (Arditi et al.)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import plain_core
from hf_icv.backbone.core import Core, Model
from hf_icv.backbone.layout import Layout
from hf_icv.backbone.writers import residual_writers
from hf_icv.interventions.base import Intervention, unit_of

_SAME_DIRECTION = 1 - 1e-5


@torch.no_grad()
def ablate(model: Model, layout: Layout, adapters: Sequence[tuple[SteeringConfig, Intervention]]) -> None:
    """Every check comes before the first change, so a refusal leaves the model as it was."""
    core = plain_core(model)
    if core.config.is_encoder_decoder or core.config.get_text_config() is not core.config:
        raise ValueError("Only a text model with one stack of blocks can merge rule='remove'. Keep it as an adapter.")
    directions = torch.stack([_one_direction(*adapter, layout.depth) for adapter in adapters]).cpu().double()
    inverse = torch.linalg.pinv(directions, rtol=1e-4)
    writers = residual_writers(core, layout)

    _untie_head(core)
    for module in writers:
        for name, weight in module.named_parameters(recurse=False):
            rows = weight.T if isinstance(module, nn.Linear) and name == "weight" else weight  # [..., hidden]
            wide = rows.float()
            rows.copy_(wide - wide @ inverse.to(wide) @ directions.to(wide))


def _one_direction(config: SteeringConfig, intervention: Intervention, depth: int) -> Tensor:
    config.check_scale()
    needed = {"tokens": "all", "decay": None, "gate": None}
    if config.strength * config.scale != 1 or any(getattr(config, name) != needed[name] for name in needed):
        raise ValueError(
            "Merging removes a direction wholly and at every token, so the adapter needs a strength and a scale of 1, "
            "tokens='all', no decay and no gate."
        )
    units = unit_of(intervention.tensors["directions"])
    steered = config.settings.layers_among(intervention.layers, depth)
    if len(steered) < depth or (units @ units[0]).abs().min() < _SAME_DIRECTION:
        raise ValueError(
            "Merging rule='remove' needs one direction that is removed at every block. Choose one block's direction, "
            f"and make the adapter from SteeringVector(dict.fromkeys(range({depth}), direction))."
        )
    return units[0]


def _untie_head(core: Core) -> None:
    """A head that shared the embeddings' change would give other logits."""
    head = core.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.weight is core.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=head.weight.requires_grad)
        core.config.tie_word_embeddings = False
