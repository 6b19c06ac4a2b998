"""A pretrained encoder learns, by LoRA in its last block, which package a sentence is from."""

import random
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from benchmarks.outer_step.tasks import Task, Weights, matrix, mean_losses

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PACKAGES = ("numpy", "scipy", "sklearn", "stdlib", "torch")
_SENTENCES = 2400  # Of each package.
_TOKENS, _RANK, _HEADS = 12, 4, 12


class FineTune(Task):
    """The frozen blocks are computed once. The last one is needed only for the first token."""

    rates, batch = (0.0003, 0.0015, 0.007), 8

    def __init__(self, documents: Mapping[str, str]) -> None:
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
        self._block: Any = model.requires_grad_(False).encoder.layer[-1]
        chance, pairs = random.Random(0), []
        for label, package in enumerate(_PACKAGES):
            text = " ".join(text for name, text in documents.items() if name.startswith(package))
            found = re.findall(r"[A-Z][a-z]* (?:[a-z,]+ ){9,}", re.sub(r"\s+", " ", text))
            starts = sorted({" ".join(sentence.split()[:10]) for sentence in found})
            pairs += [(s, label) for s in chance.sample(starts, min(len(starts), _SENTENCES))]
        chance.shuffle(pairs)
        sentences, labels = zip(*pairs, strict=True)
        tokens = tokenizer(list(sentences), truncation=True, max_length=_TOKENS)["input_ids"]
        lots = torch.split(torch.tensor(tokens), 256)
        self._inputs = torch.cat(
            [model(t, output_hidden_states=True).hidden_states[-2] for t in lots]
        )
        attention = self._block.attention.self
        self._keys, self._values = attention.key(self._inputs), attention.value(self._inputs)
        self._queries, self._labels = attention.query(self._inputs[:, 0]), torch.tensor(labels)
        self.samples = len(labels) * 4 // 5
        self.held_out = torch.arange(self.samples, len(labels))

    def initial(self) -> dict[str, Tensor]:
        width, weights = self._inputs.shape[-1], {}
        for name in ("query", "merge", "up"):
            weights[f"{name} in"] = matrix(width, _RANK)
            weights[f"{name} out"] = torch.zeros(_RANK, 4 * width if name == "up" else width)
        return weights | {"head": matrix(width, len(_PACKAGES))}

    def losses(self, weights: Weights, numbers: Tensor) -> Tensor:
        def adapter(name: str, x: Tensor) -> Tensor:
            return x @ weights[f"{name} in"] @ weights[f"{name} out"]

        block, first = self._block, self._inputs[numbers, 0]
        query = (self._queries[numbers] + adapter("query", first)).unflatten(-1, (1, _HEADS, -1))
        keys, values = (t[numbers].unflatten(-1, (_HEADS, -1)) for t in (self._keys, self._values))
        shares = ((query * keys).sum(-1, keepdim=True) / keys.shape[-1] ** 0.5).softmax(2)
        heard = (shares * values).sum(2).flatten(2)
        merge, feed = block.attention.output, block.output
        x = merge.LayerNorm(first + merge.dense(heard) + adapter("merge", heard))
        wide = torch.nn.functional.gelu(block.intermediate.dense(x) + adapter("up", x))
        x = feed.LayerNorm(x + feed.dense(wide))
        return mean_losses(x @ weights["head"], self._labels[numbers])
