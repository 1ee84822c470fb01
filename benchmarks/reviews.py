"""A task for lm-eval: is a sentence from a film review positive or negative?

The sentences are Pang and Lee's sentence polarity dataset, which NLTK has as `sentence_polarity`.
"""

from pathlib import Path
from typing import Any

import harness

_OF_EACH_KIND = 250


def accuracy(model: Any, tokenizer: Any, folder: Path) -> float:
    datasets, lm_eval = harness.peer("datasets"), harness.peer("lm_eval")
    records = [
        {"sentence": line.strip(), "label": label}
        for label, name in enumerate(["rt-polarity.neg", "rt-polarity.pos"])
        for line in (folder / name).read_text("utf-8").splitlines()[:_OF_EACH_KIND]
    ]
    task = {
        "task": "reviews",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(records)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Review: {{sentence}}\nIn one word, the sentiment of this review is",
        "doc_to_target": "label",
        "doc_to_choice": ["negative", "positive"],
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    model.config.quantization_config = None  # lm-eval refuses settings that only nybble reads
    judge = harness.peer("lm_eval.models.huggingface").HFLM(
        model, tokenizer=tokenizer, batch_size=16
    )
    return lm_eval.simple_evaluate(judge, tasks=[task])["results"]["reviews"]["acc,none"]
