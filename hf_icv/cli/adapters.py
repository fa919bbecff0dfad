"""The commands that take a saved adapter: `evaluate`, `push` and `export`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.findings import Destination
from hf_icv.cli.output import note, show, show_json


def evaluate(
    adapter: o.Adapter,
    *,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Prompts, one a line. A neutral set by default.")
    ] = None,
    expected: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of --prompts with a regular expression for each answer.")
    ] = None,
    judge: Annotated[str | None, Option(metavar="ID", help="A text classifier that detects the attribute.")] = None,
    label: Annotated[str | None, Option(help="The judge's label for the attribute.")] = None,
    pairs: Annotated[str | None, Option(metavar="FILE", help="Held-out pairs, which need no judge.")] = None,
    demonstrations: Annotated[str | None, Option(metavar="FILE", help="Pairs for the few-shot baseline.")] = None,
    instruction: Annotated[str | None, Option(help="A request in words, as a baseline.")] = None,
    choices: Annotated[
        str | None, Option(metavar="FILE", help="Questions with two choices, to measure on instead of generating.")
    ] = None,
    opposite: Annotated[str | None, Option(help="Its opposite, as a baseline for --choices.")] = None,
    strength: Annotated[
        list[float] | None,
        Option("--strength", "-s", help="Repeat it for several. By default 0.5, 1, 1.5, or -1, 0, 1 for choices."),
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Use the chat template. By default, if fitted on replies.")
    ] = None,
    topic: Annotated[
        str, Option(metavar="ID", help="The embedding model that checks whether chat replies stay on topic, or none.")
    ] = o.TOPIC_MODEL,
    max_new_tokens: Annotated[int | None, Option(min=1, help="24 by default, and 64 for chat.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="1 by default, and 0 for chat.")] = None,
    side_effects: Annotated[
        bool, Option(help="In chat, also try long replies, JSON, code, formats and facts. That takes most of the time.")
    ] = True,
    to: Destination,
    samples: Annotated[bool, Option("--samples", help="Put sample outputs on the card too.")] = False,
    columns: o.PairColumns,
    reader: o.Reader,
    base: o.StoredBase,
    batch_size: o.BatchSize = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
) -> None:
    """Measure an adapter at several strengths, beside prompting and a random vector.

    The attribute is what the adapter should add, such as a cheerful style. It is measured with --judge or --pairs.
    Without them, only what it costs is. For a trait, such as caution, give --choices.

    Example: hf-icv evaluate cheerful --pairs held_out.csv --plot sweep.png
    """
    to.check(adapter, base)
    if samples and not to.update_card:
        raise BadParameter("--samples puts outputs on the card, so it needs --update-card.")
    if expected is not None and prompts is None:
        raise BadParameter("--expected names a column of the --prompts file, so it needs that.")
    options: dict[str, Any] = {"instruction": instruction, "batch_size": batch_size, "seed": seed}
    options["chat_template_kwargs"] = o.parse_template_kwargs(chat_template_kwargs)
    options |= {"strengths": strength} if strength else {}
    if choices is not None:
        if samples or {prompts, judge, label, pairs, demonstrations, chat, max_new_tokens, temperature} != {None}:
            raise BadParameter("--choices generates nothing. Evaluate with prompts, a judge or pairs in another run.")
        questions = reader.pairs(choices, columns).items
        steered, tokenizer = cli.lib.load_adapter(adapter, **base._asdict())
        found = cli.lib.evaluate_choices(steered, tokenizer, questions, opposite=opposite, **options)
        to.deliver(found, steered, adapter)
        return
    if opposite is not None:
        raise BadParameter("--opposite is a baseline for --choices, so it needs that.")
    held_out, shots = (reader.pairs(name, columns).items if name else None for name in (pairs, demonstrations))
    # The other file flags describe the pairs.
    reader = o.Reader(reader.no_header and not (pairs or demonstrations), reader.encoding)
    texts = None if prompts is None else reader.texts(prompts, "prompt")
    answers = reader.texts(prompts, "expected", expected) if prompts and expected else None
    if judge is None and pairs is None:
        note("With neither --judge nor --pairs, this measures the side effects and not the attribute.")

    steered, tokenizer = cli.lib.load_adapter(adapter, **base._asdict())
    report = cli.lib.evaluate(
        steered,
        tokenizer,
        texts,
        judge=judge,
        label=label,
        pairs=held_out,
        demonstrations=shots,
        chat=chat,
        topic=False if topic == "none" else topic,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        side_effects=side_effects,
        expected=answers,
        **options,
    )
    to.deliver(report, steered, adapter, samples=samples)


def push(
    folder: Annotated[Path, Argument(metavar="DIR", exists=True, file_okay=False, help="A saved adapter or probe.")],
    repo: Annotated[str, Argument(help="The Hub repo, such as me/cheerful. It is created if need be.")],
    *,
    private: Annotated[
        bool, Option("--private", help="Make a new repo private. If the repo exists and is public, this is an error.")
    ] = False,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
    commit_message: Annotated[str | None, Option(help="The commit's summary.")] = None,
    create_pr: Annotated[bool, Option("--create-pr", help="Open a pull request.")] = False,
    base_model: Annotated[
        str | None, Option(metavar="ID", help="The Hub id to record for a base model that was loaded from a folder.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Upload an adapter or a probe with its card. Log in first with `hf auth login`, or set HF_TOKEN.

    Example: hf-icv push cheerful me/cheerful
    """
    commit = cli.lib.push_folder(
        folder,
        repo,
        private=private or None,
        revision=revision,
        commit_message=commit_message,
        create_pr=create_pr,
        base_model=base_model,
    )
    assert commit is not None
    if as_json:
        show_json({"commit": commit.oid, "url": commit.commit_url, "pull_request": commit.pr_url})
    else:
        show(commit.pr_url or commit.commit_url)


def export(
    adapter: o.Adapter,
    *,
    format: Annotated[o.Format, Option(help="gguf is for llama.cpp, and lora for vLLM, SGLang, TGI and PEFT.")],
    out: Annotated[Path, Option(metavar="PATH", help="A new file, or folder for lora. For lm-eval, it ends in .pt.")],
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="For lora: prompts like those that it will be used on.")
    ] = None,
    strengths: Annotated[
        str | None, Option(metavar="LIST", help="For lora: one for each of these, such as 0.5,1,1.5, in subfolders.")
    ] = None,
    base: o.StoredBase,
    as_json: o.Json = False,
) -> None:
    """Write an adapter for llama.cpp or lm-evaluation-harness, or as a LoRA.

    These formats hold a constant vector. A low-rank adapter has one for them, which does less well than it does.

    Example: hf-icv export cheerful --format gguf --out cheerful.gguf
    """
    cli.lib.check_new_file(out)
    try:
        dial = None if strengths is None else [float(each) for each in strengths.split(",")]
    except ValueError:
        raise BadParameter(
            "Give numbers with commas between them, such as 0.5,1,1.5.", param_hint="--strengths"
        ) from None
    texts = None if prompts is None else o.Reader().texts(prompts, "prompt")
    exported: Any = adapter
    tokenizer = None
    source = cli.lib.Source(adapter, revision=base.revision)
    config, intervention = cli.lib.read_adapter_or_probe(source)
    if config.rule == "low-rank":
        note("The adapter is low-rank, so this exports its constant vector, which does less well.")
    if format == "lora" or base.model is not None:
        config.allow_other_model = base.allow_other_model
        model, tokenizer = cli.lib.load_base(config.base(), source, base.model, base.device, base.dtype)
        exported = cli.lib.get_steered_model(model, config, intervention)
    fidelity = cli.lib.export_adapter(
        exported, out, format=format, tokenizer=tokenizer, prompts=texts, strengths=dial, revision=base.revision
    )
    if isinstance(fidelity, dict):
        _show_dial(fidelity, config.base().base_model_name_or_path or "BASE", out, as_json)
    elif as_json:
        show_json({"out": str(out), "format": format} | (asdict(fidelity) if fidelity else {}))
    else:
        show(f"Wrote {out}. {fidelity or ''}".strip())


def _show_dial(fidelities: dict[float, Any], base: str, out: Path, as_json: bool) -> None:
    modules = [f"{out.name}@{strength:g}={out / cli.lib.subfolder_of(strength)}" for strength in fidelities]
    command = shlex.join(
        ["vllm", "serve", base, "--enable-lora", "--max-loras", str(len(modules)), "--lora-modules", *modules]
    )
    if as_json:
        loras = [{"strength": strength} | asdict(each) for strength, each in fidelities.items()]
        show_json({"out": str(out), "format": "lora", "loras": loras, "vllm": command})
    else:
        lines = [f"Strength {strength:g}: {each}" for strength, each in fidelities.items()]
        show("\n".join([f"Wrote {out}.", *lines, "", "To serve them:", command]))
