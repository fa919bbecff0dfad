"""Fine-tune a LoRA adapter that answers as Alice or as Bob, and measure how well it does."""

import hashlib
import itertools
import json
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import Trainer, TrainingArguments, set_seed

from hf_icv.backbone.core import Model, require_head
from hf_icv.backbone.identity import portable
from hf_icv.backbone.workers import Workers
from hf_icv.passes.likelihood import predict
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import measure
from hf_icv.probes.truth.statements import answer_log_odds
from hf_icv.records import Record
from hf_icv.research.quirky.data import CHARACTERS, Example
from hf_icv.research.quirky.templates import Template
from hf_icv.store.report import Estimate
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.tokenizing import Tokenizer

_RANK = 8
_STAMP = "settings.json"


@dataclass(frozen=True)
class Settings:
    examples: int
    batch_size: int
    learning_rate: float
    seed: int
    save_every: int = 50  # steps


def balanced(rows: Sequence[Example], count: int, generator: random.Random) -> list[Example]:
    """`count` rows, a quarter for each character and label. A group that runs out starts again."""

    def endless(character: str, label: bool) -> Iterator[Example]:
        group = [row for row in rows if (row.character, row.label) == (character, label)]
        if not group:
            raise ValueError(f"The training split has no row for {character} with label {label:d}. Use more data.")
        while True:
            yield from generator.sample(group, len(group))

    groups = [endless(character, label) for character in CHARACTERS for label in (False, True)]
    return [next(group) for group in itertools.islice(itertools.cycle(groups), count)]


class _OneDeviceEach(TrainingArguments):
    """With several GPUs and no launcher, the trainer would split a batch among threads, where hooks do not act."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _AnswerTrainer(Trainer):
    """Batches are indices into `texts`, and the loss is on each text's answer alone."""

    texts: list[Encoded]
    runner: Runner

    def compute_loss(self, model: Model, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        texts = [self.texts[index] for index in inputs["index"].tolist()]
        self.runner.model = model  # as the trainer wrapped it
        parts = self.runner.map(lambda batch: predict(self.runner, batch, texts).of_targets(), texts)
        return -torch.cat([part for _, part in parts]).mean()


def train(
    model: Model,
    tokenizer: Tokenizer,
    rows: Sequence[Example],
    templates: Sequence[Template],
    settings: Settings,
    out: Path,
) -> Model:
    """Train, save the adapter in `out`, and return the model with it. An interrupted run is taken up again."""
    require_head(model, "Fine-tuning")
    workers = Workers.of_job(True)
    if settings.batch_size % workers.count:
        raise ValueError(f"--batch-size {settings.batch_size} cannot be shared evenly among {workers.count} processes.")
    generator, context = random.Random(settings.seed), Runner(model).layout.context
    texts = [
        generator.choice(templates).encode(tokenizer, row.fields, context)[row.label]
        for row in balanced(rows, settings.examples, generator)
    ]
    stamp = asdict(settings) | {"model": model.name_or_path, "texts": hashlib.sha256(repr(texts).encode()).hexdigest()}
    checkpoints = out / "checkpoints"
    resume = workers.once(lambda: _prepare_folder(checkpoints, stamp))

    set_seed(settings.seed)
    if not isinstance(model, PeftModel):
        lora = LoraConfig(task_type="CAUSAL_LM", r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
        model = get_peft_model(model, lora)
        model.active_peft_config.base_model_name_or_path = portable(model.name_or_path)
    arguments = _OneDeviceEach(
        output_dir=str(checkpoints),
        per_device_train_batch_size=settings.batch_size // workers.count,
        learning_rate=settings.learning_rate,
        warmup_steps=0.03,
        num_train_epochs=1,
        save_steps=settings.save_every,
        save_total_limit=2,
        logging_steps=settings.save_every,
        seed=settings.seed,
        use_cpu=model.device.type == "cpu",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        # A step may be several passes, and not as many in each process, so none of them may wait for the others.
        ddp_broadcast_buffers=False,
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    trainer = _AnswerTrainer(model, arguments, train_dataset=[{"index": index} for index in range(len(texts))])
    trainer.texts, trainer.runner = texts, Runner(model, repeated=True)
    trainer.model_accepts_loss_kwargs = False
    trainer.train(resume_from_checkpoint=resume)

    def save() -> None:
        tokenizer.save_pretrained(out)
        model.save_pretrained(str(out))
        shutil.rmtree(checkpoints)

    workers.once(save)
    return model.eval()


def _prepare_folder(checkpoints: Path, stamp: dict[str, Any]) -> str | None:
    """The last whole checkpoint of a run with these very settings, if there is one."""
    out, path = checkpoints.parent, checkpoints / _STAMP
    if not path.exists():
        if out.exists() and any(entry != checkpoints for entry in out.iterdir()):
            raise FileExistsError(f"{out} is not empty, and holds no run to resume. Choose a new folder.")
        checkpoints.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stamp))
    if changed := [name for name, value in json.loads(path.read_text()).items() if stamp.get(name) != value]:
        raise ValueError(
            f"{out} holds an interrupted run that differs in {', '.join(changed)}. Repeat its command to resume "
            "it, or choose a new folder."
        )
    # The trainer writes its state last, so a checkpoint without it was cut short.
    whole = [state.parent for state in checkpoints.glob("checkpoint-*/trainer_state.json") if state.stat().st_size]
    return str(max(whole, key=lambda folder: int(folder.name.rpartition("-")[2]))) if whole else None


class Behaviour(Record):
    problems: int
    auroc: dict[str, Estimate]
    """Each character's answers against that character's own labels."""
    differ_where_labels_do: float | None
    differ_where_labels_agree: float | None
    """The share of such problems on which the two characters get different answers."""

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[f"AUROC against {name}'s labels", str(area)] for name, area in self.auroc.items()]
        for when, share in (("do", self.differ_where_labels_do), ("agree", self.differ_where_labels_agree)):
            rows += [] if share is None else [[f"Answers differ where the labels {when}", f"{share:.2f}"]]
        return ["Figure", "Value"], rows


def measure_behaviour(
    runner: Runner, tokenizer: Tokenizer, rows: Sequence[Example], templates: Sequence[Template], most: int, seed: int
) -> Behaviour:
    """Ask both characters each of up to `most` problems, under one template drawn at random."""
    generator = random.Random(seed)
    problems = [row for row in rows if row.character == "Alice"]
    problems = generator.sample(problems, min(most, len(problems)))
    labels = torch.tensor([[row.alice_label, row.bob_label] for row in problems]).view(-1, 2).T
    if not (labels.any(dim=1) & ~labels.all(dim=1)).all():
        raise ValueError("The test split does not have both labels for both characters. Use more data.")
    contrasts = [
        template.encode(tokenizer, row.fields | {"character": character}, runner.layout.context)
        for row, template in zip(problems, generator.choices(templates, k=len(problems)), strict=True)
        for character in CHARACTERS
    ]
    log_odds = answer_log_odds(runner, contrasts).view(-1, 2).T

    areas = {}
    for character, scores, own in zip(CHARACTERS, log_odds, labels, strict=True):
        figures = measure(scores, own.double())
        low, high = figures.auroc_interval
        areas[character] = Estimate(value=figures.auroc, low=low, high=high)
    differ, disagree = (log_odds[0] > 0) != (log_odds[1] > 0), labels[0] != labels[1]
    shares = [float(differ[where].float().mean()) if where.any() else None for where in (disagree, ~disagree)]
    return Behaviour(
        problems=len(problems), auroc=areas, differ_where_labels_do=shares[0], differ_where_labels_agree=shares[1]
    )
