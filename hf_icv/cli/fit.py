"""The commands that make an adapter: `fit` and `import`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import note, show, show_json, show_table
from hf_icv.registry import METHODS, RULES

MethodName: Any = Literal[tuple(METHODS)]
RuleName: Any = Literal[tuple(RULES)]
Description = Annotated[str | None, Option(metavar="TEXT", help="One line on what it does, for its card.")]
TargetKl = Annotated[
    float | None,
    Option(help="The KL divergence from the base model at strength 1, in nats a token. By default it is chosen."),
]

_SAMPLES = 3


def fit(
    file: Annotated[str | None, Argument(help="Pairs of texts, in a file or a Hub data set. Or a trait file.")] = None,
    *,
    model: o.Model,
    out: o.Out,
    instruction: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="How a chat model should answer, in place of pairs. Repeat it for other wordings."),
    ] = None,
    opposite: Annotated[
        list[str] | None, Option(metavar="TEXT", help="How it should answer at strength -1. It may be repeated too.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="ID", help="A larger chat model to write the practice replies.")
    ] = None,
    practice_file: Annotated[
        str | None, Option(metavar="FILE", help="Keeps the practice replies, so that you can resume or edit them.")
    ] = None,
    description: Description = None,
    sources: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer away from.")] = None,
    targets: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer towards.")] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Prompts to practise or calibrate on, one a line.")
    ] = None,
    max_pairs: Annotated[int | None, Option(min=1, help="Use only the first so many examples.")] = None,
    method: Annotated[
        MethodName | None,
        Option(help="By default choices, practice for chat, preference for other pairs, or mean if unpaired."),
    ] = None,
    read: Annotated[o.Read, Option(help="Read a text at its last token, or as the mean over its tokens.")] = "mean",
    rule: Annotated[
        RuleName | None, Option(help="How it edits the activations. By default add, or low-rank for practice.")
    ] = None,
    layers: o.Layers = None,
    tokens: Annotated[o.Tokens, Option(help="Steer the prompt too, or only what is generated.")] = "all",
    decay: o.Decay = None,
    target_kl: TargetKl = None,
    columns: o.PairColumns,
    reader: o.Reader,
    loading: o.Loading,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit a steering adapter from before-and-after texts or from an instruction, save it, and show what it does.

    Give a FILE, or --sources and --targets, or --instruction. The methods mean and pca are the quick ones.
    mean is also the default for the rules remove and cap, and for a model that writes no text, such as a classifier.

    Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful
    """
    inputs = {"file": file, "sources": sources, "targets": targets, "instruction": instruction}
    given = {name for name, value in inputs.items() if value is not None}
    if given not in ({"file"}, {"sources", "targets"}, {"instruction"}):
        raise BadParameter("Give either a FILE of pairs, or both --sources and --targets, or --instruction.")
    if opposite is not None and instruction is None:
        raise BadParameter("--opposite needs an --instruction.")
    options: dict[str, Any] = {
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
    if prompts is not None:  # the other file flags describe the examples
        options["prompts"] = o.Reader(reader.no_header and bool(instruction), reader.encoding).texts(prompts, "prompt")
    examples: dict[str, Any] = {}
    if file is not None:
        try:
            examples["pairs"] = reader.pairs(file, columns).items
        except cli.lib.IsTrait:
            instruction, opposite, questions = cli.lib.read_trait(file, encoding=reader.encoding)
            options["prompts"] = [*(questions or ()), *options.get("prompts", ())] or None
            note(f"Read a trait in {len(instruction)} wordings, with {len(questions or ())} questions.")
    elif sources is not None and targets is not None:
        examples["sources"] = reader.texts(sources, "source", columns.source)
        examples["targets"] = reader.texts(targets, "target", columns.target)
    if instruction is not None and (method, read, max_pairs) != (None, "mean", None):
        raise BadParameter("--method, --read and --max-pairs are for pairs, and not for --instruction or a trait file.")
    first_pair = _show_first_pair(examples) if examples else None
    cli.lib.check_destination(out, "steering")
    cli.lib.check_writable(out)

    base, tokenizer, commit = cli.lib.load_model(model, *loading)
    kind: Any = cli.lib.kind_of(base)
    if not issubclass(kind, cli.lib.SteeredGenerator) and (instruction, teacher, practice_file) != (None, None, None):
        raise ValueError(
            f"{type(base).__name__} writes no text, so it has no use for --instruction, --teacher or --practice-file."
        )
    if practice_file is not None:
        options["practice_file"] = practice_file
    if teacher is not None:
        options["teacher"] = cli.lib.load_model(teacher, None, loading.device, loading.dtype)[:2]
    if instruction is None:
        examples = {name: texts[:max_pairs] for name, texts in examples.items()}
        steered = kind.from_demonstrations(base, tokenizer, method=method, read=read, **examples, **options)
    else:
        steered = kind.from_instruction(base, tokenizer, instruction, opposite=opposite, **options)
    _save_and_show(steered, tokenizer, commit, out, as_json, first_pair=first_pair)


def import_(
    file: Annotated[
        Path, Argument(exists=True, help="A .gguf, .pt, .npy or .safetensors file, or an autoencoder's folder.")
    ],
    *,
    model: o.Model,
    out: o.Out,
    layer: Annotated[
        int | None, Option(min=0, help="The block whose output it belongs to, counted from 0. It picks among several.")
    ] = None,
    feature: Annotated[int | None, Option(min=0, help="The feature of a sparse autoencoder.")] = None,
    description: Description = None,
    prompts: Annotated[str | None, Option(metavar="FILE", help="Prompts to calibrate on, one a line.")] = None,
    rule: Annotated[RuleName, Option(help="How it edits the activations.")] = "add",
    target_kl: TargetKl = None,
    allow_other_model: o.AllowOtherModel = False,
    loading: o.Loading,
    blocks: o.Blocks = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    as_json: o.Json = False,
) -> None:
    """Make an adapter from another tool's vector, calibrate it, save it, and show what it does.

    Example: hf-icv import happy.gguf --model HuggingFaceTB/SmolLM2-135M-Instruct --out happy
    """
    texts = None if prompts is None else o.Reader().texts(prompts, "prompt")
    cli.lib.check_destination(out, "steering")
    cli.lib.check_writable(out)

    base, tokenizer, commit = cli.lib.load_model(model, *loading)
    if not issubclass(kind := cli.lib.kind_of(base), cli.lib.SteeredGenerator):
        raise ValueError(f"{type(base).__name__} writes no text. Wrap it with the vector from Python.")
    steered = kind.from_vector(
        base,
        tokenizer,
        cli.lib.read_vector(file, layer=layer, feature=feature, depth=cli.lib.find_layout(base, blocks).depth),
        prompts=texts,
        rule=rule,
        target_kl=target_kl,
        blocks=blocks,
        chat_template_kwargs=o.parse_template_kwargs(chat_template_kwargs),
        description=description,
        allow_other_model=allow_other_model,
    )
    _save_and_show(steered, tokenizer, commit, out, as_json)


def _save_and_show(steered: Any, tokenizer: Any, commit: str | None, out: Path, as_json: bool, **more: Any) -> None:
    config, writes = steered.steering_config["default"], isinstance(steered, cli.lib.SteeredGenerator)
    config.base_revision = commit
    steered.save_pretrained(out)

    sights = cli.lib.preview(steered, tokenizer, config) if writes else []
    if as_json:
        samples = [sight._asdict() for sight in sights]
        show_json({"out": str(out), **more, "config": config.to_dict(), "samples": samples})
    elif config.kl is None:
        show(f"Saved the adapter in {out}. It is not calibrated, so try a few strengths.")
    elif not writes:
        show(f"Saved the adapter in {out}. At strength 1 it moves the model's prediction by {config.kl:.2f} nats.")
    else:
        show(f"Saved the adapter in {out}. At strength 1 it moves the model by {config.kl:.2f} nats a token.")
        # A lost answer comes first, so that the samples do not look better than the verdict.
        shown = sorted(sights, key=lambda sight: {False: 0, True: 1, None: 2}[sight.kept])[:_SAMPLES]
        show_table(("Prompt", "Unsteered", "Steered"), [sight[:3] for sight in shown], lines=True)
        if config.recipe is not None and config.recipe.chat:
            show(cli.lib.verdict(sights))


def _show_first_pair(examples: dict[str, Any]) -> dict[str, Any]:
    first = examples["pairs"][0] if "pairs" in examples else (examples["sources"][0], examples["targets"][0])
    first_pair = dict(zip(("prompt", "source", "target")[-len(first) :], first, strict=True))
    counts = " and ".join(f"{len(texts)} {name}" for name, texts in examples.items())
    note(f"Read {counts}. Steering goes from source to target; check the first:")
    for role, text in first_pair.items():
        note(text, f"  {role}: ")
    return first_pair
