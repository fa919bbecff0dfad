"""Build every model type in transformers' causal-LM mapping tiny, and check fitting, steering and probing.

python -m benchmarks.census [MODEL_TYPE ...]
"""

import sys
import warnings
from collections import defaultdict

from huggingface_hub.utils import disable_progress_bars
from transformers import logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import zoo


def examine(model_type: str) -> tuple[str, Exception | None]:
    try:
        model = zoo.build(model_type)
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
    disable_progress_bars()
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    outcomes = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, error = examine(model_type)
        outcomes[outcome].append(model_type)
        if error is not None:
            print(f"{model_type}: {outcome}: {' '.join(str(error).split())[:240]}", flush=True)
    for outcome, model_types in outcomes.items():
        print(f"\n{len(model_types)} {outcome}: {', '.join(model_types)}")
    return int("WRONG" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
