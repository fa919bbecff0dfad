"""Lay tokenized texts out as model inputs: one text a row, or many that share their prefixes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_icv.backbone.devices import send
from hf_icv.tokens.encoding import Encoded, shared_length


@dataclass(frozen=True)
class Batch:
    """One forward pass over some of the texts."""

    inputs: dict[str, Tensor]
    offsets: Tensor
    """[rows, columns]: each token's distance from its text's last context token, and -1 before that."""
    members: list[int]
    """Which of the texts are here."""
    slots: list[list[int]]
    """For each member, where its tokens are among the rows × columns positions."""


@dataclass
class Row:
    """Texts as a prefix tree, flattened depth first. One text alone is an ordinary row."""

    tokens: list[tuple[int, int]] = field(default_factory=list)  # (id, offset)
    columns: dict[int, list[int]] = field(default_factory=dict)  # each text's path through the tree

    def add(self, index: int, text: Encoded, limit: int | None = None) -> bool:
        """Branch off the last text added, unless the row would then be longer than `limit`."""
        tokens = [(token, max(place - text.start + 1, -1)) for place, token in enumerate(text.ids)]
        last = next(reversed(self.columns.values()), [])
        shared = shared_length(tokens, [self.tokens[column] for column in last])
        end = len(self.tokens) + len(tokens) - shared
        if self.columns and limit is not None and end + len(text.tail) > limit:
            return False
        self.columns[index] = [*last[:shared], *range(len(self.tokens), end)]
        self.tokens += tokens[shared:] + [(token, len(text.own)) for token in text.tail]
        return True


def plain_rows(texts: Sequence[Encoded]) -> list[Row]:
    """One text a row."""
    rows = [Row() for _ in texts]
    for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
        row.add(index, text)
    return rows


def packed_rows(texts: Sequence[Encoded], limit: int, most_texts: int | None) -> list[Row]:
    """Rows of up to `limit` tokens. Sorting makes neighbours of the texts that share most."""
    rows = [Row()]
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        if len(rows[-1].columns) == most_texts or not rows[-1].add(index, texts[index], limit):
            rows.append(Row())
            rows[-1].add(index, texts[index])
    return rows


def group_rows(rows: Sequence[Row], budget: int, most_texts: int | None, most_padding: int) -> Iterator[list[Row]]:
    """Groups of similar length within `budget` tokens. The longest come first, to hit memory limits early."""
    group: list[Row] = []
    count = 0
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        too_many = most_texts is not None and count + len(row.columns) > most_texts
        width = len(group[0].tokens) if group else 0
        wasteful = width - len(row.tokens) > most_padding
        if group and (too_many or wasteful or (len(group) + 1) * width > budget):
            yield group
            group, count = [], 0
        group.append(row)
        count += len(row.columns)
    if group:
        yield group


def collate(rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Batch:
    """Pad on the right, where a causal model never looks, so any token id can be the padding."""
    width = max(len(row.tokens) for row in rows)
    tokens = torch.tensor([row.tokens + [(0, -1)] * (width - len(row.tokens)) for row in rows])
    inputs = {"input_ids": tokens[..., 0].contiguous()}
    if all(len(row.columns) == 1 for row in rows):
        lengths = torch.tensor([len(row.tokens) for row in rows])
        inputs["attention_mask"] = (torch.arange(width) < lengths[:, None]).long()
    else:
        inputs |= _tree_attention(rows, width, device, dtype)
    return Batch(
        inputs={name: send(tensor, device) for name, tensor in inputs.items()},
        offsets=send(tokens[..., 1], device),
        members=[index for row in rows for index in row.columns],
        slots=[
            [place * width + column for column in path]
            for place, row in enumerate(rows)
            for path in row.columns.values()
        ],
    )


def collate_halves(rows: Sequence[Row], first_token: int, device: torch.device) -> Batch:
    """One text a row, with its context for an encoder and the rest for a decoder that starts from `first_token`.

    The slots are the decoder's. Those of a context all stand for its first position.
    """
    contexts = [[token for token, offset in row.tokens if offset <= 0] for row in rows]
    answers = [[first_token, *(token for token, offset in row.tokens if offset > 0)] for row in rows]
    inputs = {
        "input_ids": _padded(contexts),
        "attention_mask": _padded([[1] * len(context) for context in contexts]),
        "decoder_input_ids": _padded(answers),
        "decoder_attention_mask": _padded([[1] * len(answer) for answer in answers]),
    }
    width = max(map(len, answers))
    return Batch(
        inputs={name: send(tensor, device) for name, tensor in inputs.items()},
        offsets=torch.arange(width, device=device).expand(len(rows), -1),
        members=[index for row in rows for index in row.columns],
        slots=[[place * width + max(offset, 0) for _, offset in row.tokens] for place, row in enumerate(rows)],
    )


def _padded(rows: Sequence[Sequence[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def _tree_attention(rows: Sequence[Row], width: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Each token sees its ancestors alone, at the positions that they have in its text."""
    # Depth first, a token's descendants follow it without a gap, up to the end of the last text that passes through it.
    positions, last = [[0] * width for _ in rows], [list(range(width)) for _ in rows]
    for place, row in enumerate(rows):
        for path in row.columns.values():
            for position, column in enumerate(path):
                positions[place][column], last[place][column] = position, max(last[place][column], path[-1])
    columns = torch.arange(width, device=device)
    visible = (columns <= columns[:, None]) & (columns[:, None] <= send(last, device)[:, None])
    return {"attention_mask": additive_mask(visible, dtype)[:, None], "position_ids": send(positions, device)}


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
