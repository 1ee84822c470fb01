"""Time `nybble quantize` on a stored model of Llama-3-8B's shape, under a cap on the GPU's memory.

Options that are not named here go to that command, such as `--method distill` or `--bits 3`.
"""

import tempfile
import time
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from nybble import cli
from nybble.models.calibrate import texts

import harness
import llama
from training import capped

CAP = 24e9


def store(folder: Path, device: str, blocks: int) -> None:
    """The tokenizer makes about as many tokens of the built-in text as a real one does."""
    llama.dense(device, blocks).save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(texts.CALIBRATION_TEXT)], 512 if device == "cpu" else 8192, 1, False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--blocks", type=int, default=llama.BLOCKS)
    options, others = parser.parse_known_args()
    device, results = options.device, harness.Results()
    harness.describe_machine(torch.device(device))
    with tempfile.TemporaryDirectory() as folder:
        store(source := Path(folder, "floats"), device, options.blocks)
        with capped(CAP):
            start = time.perf_counter()
            if cli.main(["quantize", str(source), f"{folder}/out", "--device", device, *others]):
                raise SystemExit(1)
            seconds = time.perf_counter() - start
    figures = {"s": seconds, "peak GB": torch.cuda.max_memory_allocated() / 1e9}
    results.add({"blocks": options.blocks, "options": " ".join(others)}, figures, {})
    results.save(options.json)


if __name__ == "__main__":
    main()
