"""TRL's trainers and transformers' server, with and without `accelerate`."""

import contextlib
import socket
import subprocess
import sys
import time

import peft
import pytest
import torch

import nybble

from support import consumers, tiny_models
from support.tuning import counting_ops

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = [" ".join(tiny_models.WORDS[start : start + 5 + start % 7]) for start in range(4, 20)]
PAIRS = {"prompt": TEXTS, "chosen": [" w1 w2 w3"] * 16, "rejected": [" w9 w7"] * 16}


@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        ("SFT", {"text": TEXTS}, {"gradient_accumulation_steps": 2}),
        ("SFT", {"text": TEXTS}, {"packing": True, "max_length": 24}),
        ("DPO", PAIRS, {}),
    ],
)
def test_trl_takes_the_same_steps(layer_device, llama_folder, kind, data, options):
    import datasets
    import trl

    tokenizer = tiny_models.tokenizer(chat=False)
    tokenizer.eos_token = tokenizer.pad_token = "<eos>"

    def losses(accelerates):
        torch.manual_seed(0)
        model = consumers.load(llama_folder, layer_device, "nf4")
        if accelerates:
            nybble.accelerate(model)
        settings = {"max_steps": 6, "learning_rate": 2e-3, "logging_steps": 1, "report_to": []}
        settings |= {"bf16": False, "use_cpu": layer_device.type == "cpu"}
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(
                "out", per_device_train_batch_size=2, **settings | options
            ),
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses(False)
    with counting_ops() as counts:
        assert losses(True) == pytest.approx(expected, rel=2e-3)
    assert counts["gated_backward"] > 0
    assert len(set(expected)) == 6


@contextlib.contextmanager
def serving(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "run", "--accelerate", "transformers", "serve"]
    command += [folder, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_transformers_server_answers_the_openai_client(llama_folder, tmp_path):
    import openai

    model, tokenizer, _ = nybble.load_model(llama_folder, "nf4", "cpu")
    folder, messages = (
        tiny_models.save(model, tmp_path / "nf4"),
        [{"role": "user", "content": "w1"}],
    )
    expected = nybble.generate(model, tokenizer, messages, max_new_tokens=8, temperature=0)
    with serving(folder, tmp_path / "log") as address:
        chat = openai.OpenAI(base_url=address, api_key="none").chat.completions
        request = {"model": folder, "messages": messages, "max_tokens": 8, "temperature": 0}
        assert chat.create(**request).choices[0].message.content.split() == expected.split()
        pieces = (
            x.choices[0].delta.content for x in chat.create(**request, stream=True) if x.choices
        )
        assert "".join(filter(None, pieces)).split() == expected.split()
    assert "nybble is" not in (tmp_path / "log").read_text()  # as a fallback would say
