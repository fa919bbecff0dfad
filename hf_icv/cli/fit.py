"""`hf-icv fit`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import Read, RecipeMethod, RuleName, Tokens

if TYPE_CHECKING:
    pass

_SHOWN = 3


def fit(
    file: Annotated[str | None, Argument(help="Pairs of texts: a file, or a Hub data set's id.")] = None,
    *,
    model: o.Model,
    out: o.Out,
    instruction: Annotated[
        str | None, Option(metavar="TEXT", help="How a chat model should answer, in place of pairs.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="ID", help="A larger chat model to write the practice replies.")
    ] = None,
    description: Annotated[str | None, Option(metavar="TEXT", help="One line on what it does, for its card.")] = None,
    sources: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer away from.")] = None,
    targets: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer towards.")] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Prompts to practise or calibrate on, one a line.")
    ] = None,
    max_pairs: Annotated[int | None, Option(min=1, help="Use only the first so many examples.")] = None,
    method: Annotated[
        RecipeMethod | None, Option(help="practice for chat replies, else preference. mean and pca are quick.")
    ] = None,
    read: Annotated[Read, Option(help="Read a text at its last token, or as the mean over its tokens.")] = "mean",
    rule: Annotated[RuleName, Option(help="How the vector is applied.")] = "add",
    layers: o.Layers = None,
    tokens: Annotated[Tokens, Option(help="Steer the prompt too, or only what is generated.")] = "all",
    decay: o.Decay = None,
    target_kl: Annotated[float | None, Option(help="The dose, in nats a token. By default it is chosen.")] = None,
    source: o.SourceColumn = None,
    target: o.TargetColumn = None,
    prompt: o.PromptColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit a steering adapter from before-and-after texts or from an instruction, save it, and show what it does.

    Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful
    """
    given = {"file": file, "sources": sources, "targets": targets, "instruction": instruction}
    if {name for name, value in given.items() if value is not None} not in (
        {"file"},
        {"sources", "targets"},
        {"instruction"},
    ):
        raise BadParameter("Give either a FILE of pairs, or both --sources and --targets, or --instruction.")
    if instruction is not None and (method, read, max_pairs) != (None, "mean", None):
        raise BadParameter("--method, --read and --max-pairs are for pairs, and not for --instruction.")

    from hf_icv.cli.inputs import Reader
    from hf_icv.cli.output import show, show_json, show_table
    from hf_icv.evaluation.preview import preview, verdict
    from hf_icv.model.generator import SteeredGenerator
    from hf_icv.model.kinds import kind_of
    from hf_icv.store.loading import load_model
    from hf_icv.store.save import check_destination, check_writable

    options: dict[str, Any] = {
        "prompts": None
        if prompts is None
        else Reader(no_header and bool(instruction), encoding).texts(prompts, "prompt"),
        "rule": rule,
        "layers": o.parse_layers(layers),
        "tokens": tokens,
        "decay": o.parse_decay(decay),
        "target_kl": target_kl,
        "batch_size": batch_size,
        "blocks": blocks,
        "seed": seed,
        "chat_template_kwargs": o.parse_template_kwargs(chat_template_kwargs),
        "description": description,
    }
    reader = Reader(no_header, encoding, delimiter, sheet, split, subset)
    examples: dict[str, Any] = {}
    if file is not None:
        examples = {"pairs": reader.pairs(file, source, target, prompt)}
    elif sources is not None and targets is not None:
        examples = {
            "sources": reader.texts(sources, "source", source),
            "targets": reader.texts(targets, "target", target),
        }
    first_pair = _show_first_pair(examples) if examples else None
    check_destination(out, "steering")
    check_writable(out)

    base, tokenizer, commit = load_model(model, revision, device, dtype)
    if teacher is not None:
        options["teacher"] = load_model(teacher, None, device, dtype)[:2]
    examples = {name: texts[:max_pairs] for name, texts in examples.items()}
    kind = kind_of(base)
    if instruction is None:
        steered = kind.from_demonstrations(base, tokenizer, method=method, read=read, **examples, **options)
    elif issubclass(kind, SteeredGenerator):
        steered = kind.from_instruction(base, tokenizer, instruction, **options)
    else:
        raise ValueError(f"{type(base).__name__} writes no text, so it has no use for --instruction.")
    config = steered.steering_config["default"]
    config.base_revision = commit
    steered.save_pretrained(out)

    sights = preview(steered, tokenizer, config) if isinstance(steered, SteeredGenerator) else []
    if as_json:
        samples = [sight._asdict() for sight in sights]
        show_json({"out": str(out), "first_pair": first_pair, "config": config.to_dict(), "samples": samples})
        return
    if not isinstance(steered, SteeredGenerator):
        dose = (
            "It is not calibrated, so try a few strengths."
            if config.kl is None
            else f"It moves a verdict by {config.kl:.2f} nats."
        )
        show(f"Saved the adapter in {out}. {dose}")
        return
    show(f"Saved the adapter in {out}. At strength 1 it moves the model by {config.kl:.2f} nats a token.")
    # A lost answer comes first, so that the samples do not look better than the verdict.
    shown = sorted(sights, key=lambda sight: {False: 0, True: 1, None: 2}[sight.kept])[:_SHOWN]
    show_table(("Prompt", "Unsteered", "Steered"), [sight[:3] for sight in shown], lines=True)
    if config.recipe is not None and config.recipe.chat:
        show(verdict(sights))


def _show_first_pair(examples: dict[str, Any]) -> dict[str, Any]:
    first = examples["pairs"][0] if "pairs" in examples else (examples["sources"][0], examples["targets"][0])
    first_pair = dict(zip(("prompt", "source", "target")[-len(first) :], first, strict=True))
    counts = " and ".join(f"{len(texts)} {name}" for name, texts in examples.items())

    from hf_icv.cli.output import note

    note(f"Read {counts}. Steering goes from source to target; check the first:")
    for role, text in first_pair.items():
        note(text, f"  {role}: ")
    return first_pair
