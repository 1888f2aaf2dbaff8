"""Draws from a generator that lives as long as the module, as lm-eval's GPQA does."""

import random

generator = random.Random(42)


def process_docs(dataset):
    return dataset.map(lambda doc: {"text": f"{generator.random()} {doc['text']}"})
