"""Build every model type in one of transformers' Auto mappings tiny, and check fitting, steering and probing.

python -m benchmarks.census [--mapping NAME] [MODEL_TYPE ...]
"""

import argparse
import sys
import warnings
from collections import defaultdict
from typing import Any

from huggingface_hub.utils import disable_progress_bars
from transformers import logging

from hf_icv.backbone.heads import HEADLESS, HEADS
from tests.support import zoo

MAPPINGS = {head.auto_class.__name__: head for head in HEADS}


def model_types(mapping: str) -> list[str]:
    """AutoModel also loads models of images and sounds, so its census is of the types that have a head for text."""
    head = MAPPINGS[mapping]
    others = [other for other in HEADS if other is not HEADLESS]
    return [name for name in head.classes if any(name in other.classes for other in others)]


def examine(model_type: str, auto_class: Any) -> tuple[str, Exception | None]:
    try:
        model = zoo.build(model_type, auto_class)
    except Exception as error:
        return "not built", error
    try:
        zoo.check(model)
    except AssertionError as error:
        return "WRONG", error
    except Exception as error:
        return "refused" if isinstance(error, ValueError) else "crashed", error
    return "passed", None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="All of the mapping's by default.")
    parser.add_argument("--mapping", choices=MAPPINGS, default="AutoModelForCausalLM")
    arguments = parser.parse_args()
    disable_progress_bars()
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    outcomes = defaultdict(list)
    for model_type in arguments.model_types or model_types(arguments.mapping):
        outcome, error = examine(model_type, MAPPINGS[arguments.mapping].auto_class)
        outcomes[outcome].append(model_type)
        if error is not None:
            print(f"{model_type}: {outcome}: {' '.join(str(error).split())[:240]}", flush=True)
    for outcome, names in outcomes.items():
        print(f"\n{len(names)} {outcome}: {', '.join(names)}")
    return int("WRONG" in outcomes or "crashed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
