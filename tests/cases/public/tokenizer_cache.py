import random

import torch
from torch import nn


class Tokenizer:
    def __init__(self):
        self.cache = {}

    def pieces(self, word):
        if word not in self.cache:
            self.cache[word] = " ".join(word)
        return self.cache[word]


def main():
    rng, tokenizer = random.Random(0), Tokenizer()
    model = nn.EmbeddingBag(256, 16).eval()
    for _ in range(300):
        words = [f"{rng.getrandbits(256):x}" for _ in range(1000)]
        ids = [ord(tokenizer.pieces(word)[0]) for word in words]
        with torch.no_grad():
            model(torch.tensor([ids]))


main()
