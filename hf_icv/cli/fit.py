"""`hf-icv fit`"""

from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from hf_icv.adapter.model import SteeredModelForCausalLM
from hf_icv.cli import options as o
from hf_icv.cli.inputs import Reader
from hf_icv.cli.output import note, show, show_json
from hf_icv.fitting.methods import Method
from hf_icv.hub.loading import load_model
from hf_icv.hub.save import check_destination
from hf_icv.models.capture import Read
from hf_icv.steering.rules import RuleName
from hf_icv.steering.settings import Tokens


def fit(
    file: Annotated[str | None, Argument(help="Pairs of texts: a file, or a Hub data set's id.")] = None,
    *,
    model: o.Model,
    out: o.Out,
    sources: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer away from.")] = None,
    targets: Annotated[str | None, Option(metavar="FILE", help="Unpaired texts to steer towards.")] = None,
    prompts: Annotated[str | None, Option(metavar="FILE", help="Prompts to calibrate on, one a line.")] = None,
    max_pairs: Annotated[int | None, Option(min=1, help="Use only the first so many examples.")] = None,
    method: Annotated[Method | None, Option(help="mean and pca take seconds; preference is the default.")] = None,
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
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit a steering adapter from before-and-after texts, calibrate it and save it.

    Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful
    """
    chosen_layers, chosen_decay = o.parse_layers(layers), o.parse_decay(decay)
    reader = Reader(no_header, encoding, delimiter, sheet, split, subset)
    examples: dict[str, Any]
    if file is not None and sources is None and targets is None:
        examples = {"pairs": reader.pairs(file, source, target, prompt)}
        first = examples["pairs"][0]
    elif file is None and sources is not None and targets is not None:
        examples = {
            "sources": reader.texts(sources, "source", source),
            "targets": reader.texts(targets, "target", target),
        }
        first = examples["sources"][0], examples["targets"][0]
    else:
        raise BadParameter("Give either a FILE of pairs, or both --sources and --targets.")
    calibration_prompts = None if prompts is None else Reader(encoding=encoding).texts(prompts, "prompt")
    first_pair = dict(zip(("prompt", "source", "target")[-len(first) :], first, strict=True))
    counts = " and ".join(f"{len(texts)} {name}" for name, texts in examples.items())
    note(f"Read {counts}. Steering goes from source to target; check the first:")
    for role, text in first_pair.items():
        note(text, f"  {role}: ")
    check_destination(out, "steering")

    base, tokenizer, commit = load_model(model, revision, device, dtype)
    examples = {name: texts[:max_pairs] for name, texts in examples.items()}
    steered = SteeredModelForCausalLM.from_demonstrations(
        base,
        tokenizer,
        **examples,
        prompts=calibration_prompts,
        method=method,
        read=read,
        rule=rule,
        layers=chosen_layers,
        tokens=tokens,
        decay=chosen_decay,
        target_kl=target_kl,
        batch_size=batch_size,
        blocks=blocks,
        seed=seed,
    )
    config = steered.steering_config["default"]
    config.base_revision = commit
    steered.save_pretrained(out)
    if as_json:
        show_json({"out": str(out), "first_pair": first_pair, "config": config.to_dict()})
    else:
        show(f"Saved the adapter in {out}. At strength 1 it moves the model by {config.kl:.2f} nats a token.")
