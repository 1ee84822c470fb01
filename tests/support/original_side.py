"""Run on the original bitsandbytes: quantize FOLDER/float each way, and read nybble's folders."""

import sys
from pathlib import Path

import bitsandbytes
import torch

from support import consumers, tiny_models


def main(folder, device):
    assert "nybble" not in sys.modules
    assert hasattr(bitsandbytes, "cuda_specs")
    logits = {}
    for quant in consumers.QUANTS:
        consumers.load(folder / "float", device, quant).save_pretrained(folder / f"theirs-{quant}")
        for name in (f"theirs-{quant}", f"ours-{quant}"):
            # With gradients on, it keeps to the kernels that compute in the model's dtype.
            model = consumers.load(folder / name, device).train(quant != "int8")
            logits[name] = model(tiny_models.tokens(device)).logits.detach().cpu()
    torch.save(logits, folder / "logits.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
