"""Fine-tune a language model in 4 bits on a data file, save the adapter, and generate from it.

It is an ordinary transformers and peft program. nybble stands in for bitsandbytes, reads the file,
and accelerates the model.
"""

import nybble

nybble.compat.install()  # before peft looks for bitsandbytes

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from tqdm.auto import trange

from nybble.errors import ModelError
from nybble.models.calibrate.documents import read_documents
from nybble.models.calibrate.texts import all_tokens

HELD_OUT_WINDOWS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="JSON Lines, CSV or text; by default, Python's reference"
    )
    parser.add_argument("--field", help="the field of the records that holds the text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("qlora-adapter"))
    gpus = [kind for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available()]
    parser.add_argument("--device", default=[*gpus, "cpu"][0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--context", type=int, default=128, help="tokens in a window")
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser.parse_args()


def python_reference() -> list[str]:
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    return list(dict.fromkeys(paragraphs))  # topics repeat each other


def load_in_4_bits(name: str, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=dtype, device_map={"": device}
    )


@torch.no_grad()
def mean_loss(model: Any, windows: torch.Tensor) -> float:
    model.eval()
    return sum(model(row, labels=row).loss.item() for row in windows.split(1)) / len(windows)


def fine_tune(model: Any, training: torch.Tensor, held_out: torch.Tensor, options: Any) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = nybble.optim.AdamW8bit(trained, lr=options.lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, options.steps)
    print(f"held-out loss at step 0: {mean_loss(model, held_out):.3f}")
    for step in (progress := trange(1, options.steps + 1, unit="step")):
        batch = training[torch.randint(len(training), (options.batch,))]
        loss = model.train()(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
        if step in (options.steps // 2, options.steps):
            progress.write(f"held-out loss at step {step}: {mean_loss(model, held_out):.3f}")


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(0)
    documents = read_documents(options.text or python_reference(), options.field)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    print(documents.description(tokenizer))
    model = load_in_4_bits(options.model, options.device)
    tokens = all_tokens(documents, tokenizer, model).to(options.device)
    if len(tokens) < 2 * options.context:
        raise SystemExit(f"the text has {len(tokens)} tokens, but needs {2 * options.context}")
    windows = tokens.unfold(0, options.context, options.context)
    windows = windows[torch.randperm(len(windows))]
    held_out, training = windows.tensor_split([min(HELD_OUT_WINDOWS, len(windows) // 5 + 1)])

    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    print(nybble.accelerate(model).training)
    fine_tune(model, training, held_out, options)
    model.save_pretrained(options.output)
    # From this, `nybble merge` and `nybble generate` learn what the adapter was trained on.
    model.config.quantization_config.to_json_file(options.output / "quantization_config.json")
    print(f"saved the adapter in {options.output}")

    model = peft.PeftModel.from_pretrained(
        load_in_4_bits(options.model, options.device), options.output
    )
    prompt = held_out[:1, : options.context // 4]
    answer = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=options.context // 3
    )
    print(f"{tokenizer.decode(prompt[0])} >>>{tokenizer.decode(answer[0, prompt.shape[1] :])}")


if __name__ == "__main__":
    try:
        main()
    except ModelError as error:
        raise SystemExit(str(error)) from error
