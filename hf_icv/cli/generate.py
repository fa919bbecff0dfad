"""`hf-icv generate`"""

from typing import Annotated

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o


def generate(
    adapter: o.Adapter,
    prompt: Annotated[str, Argument(help="The text to continue, or the message to answer.")],
    *,
    strength: Annotated[
        list[float] | None, Option("--strength", "-s", help="Repeat it to compare several. 1 by default.")
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Use the chat template. By default, if the model has one.")
    ] = None,
    system: o.System = None,
    decay: o.Decay = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0.7,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Show the base model's text beside the steered model's, from the same seed.

    Example: hf-icv generate cheerful "The hotel was" --no-chat -s 1 -s -1
    """
    if system and chat is False:
        raise BadParameter("--system is for a chat, so it cannot go with --no-chat.")
    chosen_decay = o.parse_decay(decay)
    variables = o.parse_template_kwargs(chat_template_kwargs)

    from hf_icv.backbone.layout import find_layout
    from hf_icv.cli.output import show_json, show_table
    from hf_icv.fit.examples import encode_prompts
    from hf_icv.model.kinds import load_adapter
    from hf_icv.passes.generation import continue_prompts, decoding, own_text
    from hf_icv.tokens.chat import has_chat_template, text_tokenizer
    from hf_icv.tokens.prompts import Prompt, as_turns

    steered, tokenizer = load_adapter(adapter, revision, model, device, dtype, allow_other_model=allow_other_model)
    tokenizer = text_tokenizer(tokenizer, asked=variables)
    config = steered.steering_config["default"]
    if decay is not None:
        config.decay = chosen_decay
    if (chat or system) and not has_chat_template(tokenizer):
        raise ValueError(
            f"{'--chat' if chat else '--system'} needs a chat template, and this model has none. Leave it out."
        )
    asked: Prompt = [{"role": "system", "content": system}, *as_turns(prompt)] if system else prompt
    layout = find_layout(steered, config.blocks)
    prompts = encode_prompts(tokenizer, [asked], layout, chat=chat is not False, new_tokens=max_new_tokens, thinks=True)

    texts = {}
    for value in dict.fromkeys([0.0, *(strength or [1.0])]):
        (output,) = continue_prompts(
            steered, prompts, max_new_tokens=max_new_tokens, seed=seed, steering_strength=value, **decoding(temperature)
        )
        texts[value] = own_text(tokenizer, output)
    if as_json:
        show_json({"prompt": prompt, "outputs": [{"strength": value, "text": text} for value, text in texts.items()]})
    else:
        columns = [f"strength {value:g}" if value else "unsteered" for value in texts]
        show_table(columns, [[text.strip() for text in texts.values()]])
