"""Statements made ready for fitting: tokenized, labelled and split."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from hf_icv.models.capture import capture
from hf_icv.models.chat import has_chat_template, text_tokenizer
from hf_icv.models.core import Tokenizer, require_head, unwrap
from hf_icv.models.runner import Runner
from hf_icv.models.store import by_layer
from hf_icv.models.workers import ALONE, Workers
from hf_icv.probes.config import Method, ProbeConfig, choose_method
from hf_icv.probes.contrasts import Contrasts, Statement, answer_log_odds, check_statements, encode_statements
from hf_icv.probes.readout import Figures, measure
from hf_icv.probes.split import hold_out, set_aside
from hf_icv.probes.templates import CHAT_QUESTION, PLAIN_QUESTION, STYLES, Template, check_templates
from hf_icv.probes.vincs import CONCEPTS, check_labels
from hf_icv.progress import progress
from hf_icv.text.copies import families

Result = TypeVar("Result")
Activations: TypeAlias = Callable[[int], Tensor]
"""Gives a layer's [examples, templates, 2, hidden], on the runner's `home`."""

_FEWEST_EXAMPLES = 4


@dataclass(frozen=True)
class ProbeData:
    """Examples with their labels [examples], NaN where unknown, and a mask of those held out."""

    runner: Runner
    workers: Workers
    method: Method
    contrasts: Contrasts
    """What is read of each example."""
    templates: tuple[Template, ...]
    """Empty for ready-made clusters."""
    chat: bool
    erase: tuple[str, ...]
    layers: list[int]
    labels: Tensor
    labelled: bool
    """False if the model's own answers stand in for the labels."""
    held_out: Tensor
    checked: Tensor
    """Those of the held-out examples that are measured."""
    choosing: Tensor
    """Those of the fitted examples that choose a contrast method's block, by a trial fit on the others."""
    zero_shot: Figures | None

    @contextmanager
    def activations(self) -> Iterator[Activations]:
        """From one pass over the data, whose examples the workers share out."""
        examples, width = len(self.contrasts), self.runner.layout.width
        chunks = capture(self.runner, self.contrasts, self.layers, "last", self.workers)
        with by_layer(chunks, (examples, len(self.contrasts[0]), len(self.layers), width), self.runner.home) as stored:
            yield lambda layer: stored[self.layers.index(layer)].view(examples, -1, 2, width)

    def map_layers(self, activations: Activations, work: Callable[[Tensor], Result]) -> dict[int, Result]:
        """`work` on each layer, which the workers share out."""
        mine = progress(self.workers.share(self.layers), desc="Fitting layers", unit="layer")
        parts = self.workers.gather(lambda: [work(activations(layer)) for layer in mine])
        return dict(zip(self.layers, chain.from_iterable(parts), strict=True))


def prepare(
    runner: Runner,
    tokenizer: Tokenizer,
    statements: Iterable[Statement],
    labels: Iterable[object] | None,
    config: ProbeConfig,
    workers: Workers = ALONE,
) -> ProbeData:
    """Check, tokenize and split the statements. With no labels, the model's own answers stand in."""
    tokenizer = text_tokenizer(tokenizer, asked=config.chat_template_kwargs)
    examples = check_statements(statements)
    known = check_labels(labels, len(examples))
    if len(examples) < _FEWEST_EXAMPLES:
        raise ValueError(
            f"Too few examples: there are {len(examples)} statements. A probe needs at least "
            f"{_FEWEST_EXAMPLES}, and some dozens to be of use."
        )
    layers, labelled = runner.layout.resolve(config.layers), not known.isnan().all()
    templates = check_templates(config.templates) if isinstance(examples[0], str) else ()
    method, chats = choose_method(config, labelled=labelled, clusters=not templates), has_chat_template(tokenizer)
    if not labelled:
        _check_unsupervised(runner, config)
    encode = partial(encode_statements, tokenizer, layout=runner.layout)
    chat, erase = config.chat, (CONCEPTS if templates else ("choice",)) if config.erase is None else tuple(config.erase)
    direct, read_under = method == "direct", templates
    if direct and templates == STYLES["default"]:
        read_under, chat = (CHAT_QUESTION if chats else PLAIN_QUESTION,), chats
    contrasts = workers.agree(lambda: encode(examples, read_under, chat, direct=direct), known.tolist(), config)

    def ask(asked: Contrasts) -> Tensor:
        return torch.cat(workers.gather(lambda: answer_log_odds(runner, workers.share(asked))))

    # Chat models answer better when asked in chat. Users' templates may ask about something else than truth.
    ways_to_ask = [(templates, config.chat), *[((CHAT_QUESTION,), True)] * (chats and templates in STYLES.values())]
    if not labelled:
        known = _split_at_median(
            ask(contrasts if len(ways_to_ask) == 1 else encode(examples, *ways_to_ask[-1])), contrasts
        )
    texts = [text if isinstance(text, str) else " ".join(text[0]) for text in examples]
    kin = families(texts)
    held_out, checked = hold_out(contrasts, known, config.validation, config.seed, kin)
    choosing = torch.zeros(0, dtype=torch.bool) if direct else set_aside(contrasts, known, ~held_out, config.seed, kin)

    zero_shot = None
    if labelled and unwrap(runner.model).can_generate():
        rows = checked.nonzero()[:, 0].tolist()
        figures = (measure(ask(encode([examples[row] for row in rows], *way)), known[rows]) for way in ways_to_ask)
        zero_shot = max(figures, key=lambda found: found.auroc)

    if direct:
        used, erase = ~known.isnan(), ()  # it has no use for the others
        contrasts = list(compress(contrasts, used))
        known, held_out, checked = known[used], held_out[used], checked[used]
    return ProbeData(
        runner,
        workers,
        method,
        contrasts,
        read_under,
        chat,
        erase,
        layers,
        known,
        labelled,
        held_out,
        checked,
        choosing,
        zero_shot,
    )


def _check_unsupervised(runner: Runner, config: ProbeConfig) -> None:
    weights = config.weights
    if config.method in ("direct", "logistic") or (
        weights is not None and not (weights.variance or weights.covariance)
    ):
        raise ValueError(
            f"method={config.method!r} learns from labels alone here, and there are none. Give labels, or use "
            "'crc', 'ccs', or 'vincs' with a variance or covariance weight."
        )
    require_head(runner.model, "A probe without labels")


def _split_at_median(log_odds: Tensor, contrasts: Contrasts) -> Tensor:
    """Models lean towards one answer, so the sign of the log-odds says little. This assumes balanced classes."""
    # Rounding differs between batches, and must not give two copies of a statement different labels.
    by_example = dict(zip(contrasts, log_odds.tolist(), strict=True))
    values = torch.tensor([by_example[example] for example in contrasts])
    return (values > values.median()).double()
