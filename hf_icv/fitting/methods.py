"""From a method's name and a user's demonstrations to the objective and the examples of a fit."""

from functools import partial
from typing import Literal, TypeAlias, get_args

from hf_icv.fitting.closed_forms import MeanShift, PrincipalShift
from hf_icv.fitting.demonstrations import Demonstrations, Unpaired, are_replies
from hf_icv.fitting.examples import LEAD_IN, Examples, encode_examples, reads_first_position
from hf_icv.fitting.fit import Learner, Objective
from hf_icv.fitting.preference import Preference
from hf_icv.models.capture import Read
from hf_icv.models.core import Tokenizer, require_head

Method: TypeAlias = Literal["pca", "mean", "preference"]
RecipeMethod: TypeAlias = Literal["pca", "mean", "preference", "practice"]


def choose_method(
    method: RecipeMethod | None, given: Demonstrations, read: Read, *, chats: bool, taught: bool, takes_away: bool
) -> RecipeMethod:
    """The method of `from_demonstrations`, given whether the model `chats`, has a teacher, and what the rule does."""
    if method is None and (isinstance(given, Unpaired) or takes_away):
        method = "mean"
    elif method is None:
        method = "practice" if taught or (chats and are_replies(given) and read == "mean") else "preference"
    if method not in get_args(RecipeMethod):
        raise ValueError(f"method must be one of {get_args(RecipeMethod)}, not {method!r}.")
    if taught and method != "practice":
        raise ValueError(f"method={method!r} has no use for a teacher. Give pairs, and leave method out.")
    if method == "practice" and read != "mean":
        raise ValueError(f"method='practice' reads no activations, so read={read!r} would do nothing. Leave it out.")
    if method == "practice" and isinstance(given, Unpaired):
        raise ValueError("method='practice' needs pairs. For unpaired examples, use method='mean'.")
    return method


def prepare_fit(
    tokenizer: Tokenizer,
    given: Demonstrations,
    learner: Learner,
    method: Method,
    read: Read | None,
    lead_in: str | None,
    seed: int,
) -> tuple[Examples, Objective]:
    """Check what is left to check, and tokenize. The arguments mean what they do in `fit_icv`."""
    for name, value, kind in (("method", method, Method), ("read", read or "mean", Read)):
        if value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
    if isinstance(given, Unpaired) and method != "mean":
        raise ValueError(f"method={method!r} needs pairs. For unpaired examples, use method='mean'.")
    runner, layers, workers = learner
    if method == "preference":
        require_head(runner.model, "method='preference'")
        lead_in = lead_in or LEAD_IN  # a text's first token needs something to be predicted from
    read = read or ("mean" if are_replies(given) or lead_in is not None or runner.layout.looks_ahead else "last")
    objectives: dict[Method, Objective] = {
        "mean": MeanShift(read),
        "pca": PrincipalShift(read),
        "preference": Preference(read, seed),
    }

    def encode() -> Examples:
        after = partial(encode_examples, tokenizer, given, runner.layout, closed=method == "preference")
        examples = after(lead_in)
        return after(LEAD_IN) if reads_first_position([*examples.sources, *examples.targets], read) else examples

    examples = workers.agree(encode, layers, read, method)
    return examples, objectives[method]
