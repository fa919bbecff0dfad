"""Find the texts that are copies of each other, or nearly so."""

import unicodedata
from collections.abc import Sequence

import numpy as np

_NEAR = 0.6  # a cosine, which a typo or a few more words stay above, and another city in the same sentence below
_LETTERS = 6
_COMMON = 256  # a run of letters in more texts than this links none of them, which keeps the time linear
_BLOCK = 1024


def families(texts: Sequence[str]) -> list[int]:
    """A number for each text, which it shares with those that are nearly the same.

    Texts are compared by their runs of letters, and the rarer a run the more it counts, so a shared template makes no
    family. Each joins the family whose first member is nearest, so that no chain of small changes joins them all.
    """
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import normalize

    plain = [" ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".!? ") for text in texts]
    place = {text: index for index, text in enumerate(dict.fromkeys(plain))}
    counter = CountVectorizer(analyzer="char", ngram_range=(_LETTERS, _LETTERS), binary=True)
    runs = counter.fit_transform(f" {text} ".ljust(_LETTERS, "_") for text in place)
    counts = np.asarray(runs.sum(axis=0))[0]
    vectors = normalize(runs.multiply(np.log(len(place) / counts))).tocsr()[:, counts <= _COMMON]

    family, columns = np.full(len(place), -1), vectors.T.tocsr()
    for first in range(0, len(place), _BLOCK):
        for index, row in enumerate(vectors[first : first + _BLOCK] @ columns, start=first):
            near = (row.data >= _NEAR) & (family[row.indices] == row.indices)
            family[index] = row.indices[near][row.data[near].argmax()] if near.any() else index
    return [int(family[place[text]]) for text in plain]
