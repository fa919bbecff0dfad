"""`hf-icv chat`"""

from typing import Annotated

from typer import Argument, Option

from hf_icv.cli import options as o


def chat(
    ids: Annotated[list[str], Argument(metavar="[NAME=]ID...", help="Adapters of one base: folders or Hub ids.")],
    *,
    system: o.System = None,
    strength: Annotated[float, Option("--strength", "-s", help="Each adapter's strength at the start.")] = 1.0,
    decay: o.Decay = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0.7,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
) -> None:
    """Talk to a steered model, and change the strengths between turns.

    Example: hf-icv chat model_cards/pirate --system "You run a bakery."
    """
    chosen_decay, variables = o.parse_decay(decay), o.parse_template_kwargs(chat_template_kwargs)

    from hf_icv.cli import chat_loop

    catalog = chat_loop.load(ids, model, device, dtype, allow_other_model=allow_other_model)
    chat_loop.set_template_variables(catalog, variables)
    if decay is not None:
        for config in catalog.steered.steering_config.values():
            config.decay = chosen_decay
    chat_loop.run(catalog, system, strength, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
