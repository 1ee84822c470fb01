"""Time eager `generate` and a QLoRA step of a Llama-3-8B-shaped model, on both libraries.

The same program runs in two processes, one of them with nybble standing in for bitsandbytes. They
take turns. The weights are random, and quantized to NF4 with nested scales.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from typing import Any

import torch

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = LLAMA_3_8B | {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
}
PROMPT_TOKENS, NEW_TOKENS, TRAINING_TOKENS = 16, 16, 2048


class Worker:
    """The program under test. It knows bitsandbytes, transformers and peft, and not nybble."""

    def __init__(self, device: str) -> None:
        import bitsandbytes
        import peft
        import transformers

        self.device, self._peft, self._optimizer = device, peft, bitsandbytes.optim.AdamW8bit
        config = transformers.LlamaConfig(
            **TINY if device == "cpu" else LLAMA_3_8B, eos_token_id=None
        )
        with torch.device(device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, dense in list(self.model.model.named_modules()):
            if isinstance(dense, torch.nn.Linear):
                sizes = dense.in_features, dense.out_features
                layer = bitsandbytes.nn.LinearNF4(*sizes, False, torch.bfloat16, device="meta")
                weight = bitsandbytes.nn.Params4bit(
                    dense.weight.data, quant_type="nf4", module=layer
                )
                layer.weight, dense.weight = weight.to(device), None
                self.model.model.set_submodule(name, layer)
        self.model.is_loaded_in_4bit = True

    def tokens(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, shape, device=self.device)

    def generate(self, batch: str) -> None:
        prompt = self.tokens(int(batch), PROMPT_TOKENS)
        self.model.eval().generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS
        )

    @functools.cached_property
    def training(self) -> tuple[Any, Any]:
        config = self._peft.LoraConfig(r=16, target_modules="all-linear")
        model = self._peft.get_peft_model(self.model, config, autocast_adapter_dtype=False).train()
        return model, self._optimizer([item for item in model.parameters() if item.requires_grad])

    def train(self) -> None:
        (model, optimizer), tokens = self.training, self.tokens(1, TRAINING_TOKENS)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def serve(self) -> None:
        """Answer each line of input with the milliseconds and the peak gigabytes of that work."""
        is_gpu = self.device != "cpu"
        for name, *arguments in map(str.split, sys.stdin):
            if is_gpu:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            getattr(self, name)(*arguments)
            if is_gpu:
                torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 1e9 if is_gpu else 0
            print("done", (time.perf_counter() - start) * 1e3, peak, flush=True)


def answer_of(worker: Any) -> list[float]:
    for line in worker.stdout:
        if line.startswith("done "):
            return [float(word) for word in line.split()[1:]]
    raise SystemExit("a worker has stopped")


def compare(options: argparse.Namespace) -> None:
    import nybble

    import harness

    command = [sys.executable, __file__, "--worker", "--device", options.device]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen(command, env=environment, **pipes)
        for name, environment in (
            ("nybble", nybble.compat.environment()),
            ("bitsandbytes", os.environ),
        )
    }
    results, peaks = harness.Results(), {}

    def time_of(name: str, work: str) -> float:
        print(work, file=workers[name].stdin, flush=True)
        milliseconds, peaks[f"{name} GB"] = answer_of(workers[name])
        return milliseconds

    for work in ("generate 1", "generate 16", "train"):
        for worker in workers.values():  # both warm up at once
            print(work, file=worker.stdin, flush=True)
        for worker in workers.values():
            answer_of(worker)
        timers = {name: functools.partial(time_of, name, work) for name in workers}
        times = harness.take_turns(timers, options.rounds)
        results.add(
            {"work": work},
            times,
            {"x bitsandbytes": times["bitsandbytes"] / times["nybble"], **peaks},
        )
    for worker in workers.values():
        worker.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="on the CPU the model is tiny")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        Worker(options.device).serve()
    else:
        compare(options)


if __name__ == "__main__":
    main()
