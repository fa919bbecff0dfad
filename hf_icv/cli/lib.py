"""The part of the library that the commands call and that is slow to import."""

# ruff: noqa: F401
# mypy: implicit-reexport

from jinja2 import TemplateError
from safetensors import SafetensorError
from torch import OutOfMemoryError, tensor

from hf_icv.adapter.storage import push_folder, read_adapter_or_probe
from hf_icv.backbone.identity import is_hub_id
from hf_icv.backbone.layout import find_layout
from hf_icv.backbone.workers import is_helper
from hf_icv.data.exchanges import as_turns
from hf_icv.data.files import FileOptions, Readable
from hf_icv.data.logs import Entry, entries_in, entries_of, is_log
from hf_icv.data.pairs import pairs_in
from hf_icv.data.questions import questions_in
from hf_icv.data.statements import negations_in, statements_in, texts_in
from hf_icv.data.structured import IsTrait, load_dataset
from hf_icv.data.table import Reading
from hf_icv.data.traits import read_trait
from hf_icv.evaluation.choices import evaluate_choices
from hf_icv.evaluation.evaluate import evaluate
from hf_icv.evaluation.preview import preview, verdict
from hf_icv.export.adapter import export_adapter
from hf_icv.export.lora import subfolder_of
from hf_icv.export.vector_files import read_vector
from hf_icv.fit.examples import encode_prompts
from hf_icv.model.generator import SteeredGenerator
from hf_icv.model.kinds import get_steered_model, kind_of, load_adapter
from hf_icv.passes.generation import continue_prompts, decoding, own_text
from hf_icv.passes.runner import Runner
from hf_icv.probes.answer.fit import fit_answer_probe
from hf_icv.probes.answer.probe import AnswerProbe
from hf_icv.probes.base import BaseProbe, load_probe
from hf_icv.probes.concept.detection import Detection
from hf_icv.probes.concept.examples import write_concept_examples
from hf_icv.probes.concept.fit import check_name, fit_concept_probe
from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.probes.concept.turns import check_turns
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.fit import fit_probe
from hf_icv.probes.truth.probe import CANNOT_TELL, Probe
from hf_icv.progress import following_progress, progress
from hf_icv.research.quirky.cache import Cache
from hf_icv.research.quirky.data import load_splits, write_examples
from hf_icv.research.quirky.generate import arithmetic, sentiment
from hf_icv.research.quirky.templates import load_styles
from hf_icv.research.quirky.transfer import transfer
from hf_icv.research.scoreboard import Comparison, methods, swept_candidates
from hf_icv.research.sweep import SWEEP_FILES, check_sweep_folder, save_sweeps, sweep_weights
from hf_icv.runtime.decay import LambdaDecay, parse_decay
from hf_icv.store.fetch import Source
from hf_icv.store.findings import Finding
from hf_icv.store.loading import load_base, load_model, load_with_lora
from hf_icv.store.report import Report
from hf_icv.store.save import check_destination, check_new_file, check_writable, new_file
from hf_icv.tokens.chat import check_template_kwargs, has_chat_template, text_tokenizer

MISTAKES = (ValueError, OSError, ImportError, OverflowError, SafetensorError, TemplateError, OutOfMemoryError)
"""What a user can mend, and so gets as a message with no traceback."""
