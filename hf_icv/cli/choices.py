"""What help must know without importing the library. A test holds each to the library's own."""

from typing import TYPE_CHECKING, Literal

from hf_icv.registry import METHODS, RULES, TRUTH_METHODS

if TYPE_CHECKING:
    RecipeMethod = RuleName = MethodOrAuto = str
else:
    RecipeMethod, RuleName = Literal[tuple(METHODS)], Literal[tuple(RULES)]
    MethodOrAuto = Literal[("auto", *TRUTH_METHODS)]
Read = Literal["last", "mean"]
Tokens = Literal["all", "generated"]
Format = Literal["gguf", "lm-eval", "lora"]

TOPIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ARITHMETIC = ("addition", "subtraction", "multiplication", "modularaddition", "squaring")
TASKS = (*ARITHMETIC, "capitals", "hemisphere", "population", "sciq", "sentiment", "nli", "authors")
