"""What help must know without importing the library. A test holds each to the library's own."""

from typing import Literal

RecipeMethod = Literal["pca", "mean", "preference", "practice"]
Read = Literal["last", "mean"]
RuleName = Literal["remove", "cap", "norm", "add", "mlp"]
Tokens = Literal["all", "generated"]
MethodOrAuto = Literal["auto", "direct", "vincs", "crc", "mean_diff", "ccs", "logistic"]
Format = Literal["gguf", "lm-eval", "lora"]

TOPIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ARITHMETIC = ("addition", "subtraction", "multiplication", "modularaddition", "squaring")
TASKS = (*ARITHMETIC, "capitals", "hemisphere", "population", "sciq", "sentiment", "nli", "authors")
