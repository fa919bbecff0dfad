"""Statements whose labels are noise, and which come in several copies."""

import random
import string

VARIANTS = (str, str.upper, "{} ".format, "Indeed, {}".format, "{} Really.".format, lambda text: text[:5] + text[6:])


def noise(seed, variants):
    generator = random.Random(seed)
    words = ["".join(generator.choices(string.ascii_lowercase, k=9)) for _ in range(80)]
    texts = [f"The {first} is in {second}." for first, second in zip(words[::2], words[1::2], strict=True)]
    return [vary(text) for text in texts for vary in variants], [n % 2 for n in range(40) for _ in variants]
