import diffusers
import torch

import nybble

from support.consumers import kinds_of_layer
from support.numerics import relative_error


@torch.no_grad()
def test_a_diffusion_transformer_runs_and_saves_in_4_bits(layer_device, tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.mps, "is_available", lambda: True)  # diffusers insists on a GPU
    kind = diffusers.DiTTransformer2DModel
    dense = kind(4, 16, in_channels=4, num_layers=2, sample_size=8, num_embeds_ada_norm=10).eval()
    dense.save_pretrained(tmp_path / "float")
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([1, 500]), torch.tensor([0, 3])
    expected, inputs = dense(*inputs).sample, [item.to(layer_device) for item in inputs]

    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"device_map": {"": layer_device}, "torch_dtype": torch.float32}
    model = kind.from_pretrained(tmp_path / "float", quantization_config=config, **options)
    assert nybble.nn.Linear4bit in kinds_of_layer(model)
    sample = model(*inputs).sample
    assert 1e-4 < relative_error(sample, expected) < 0.2

    model.save_pretrained(tmp_path / "nf4")
    assert torch.equal(kind.from_pretrained(tmp_path / "nf4", **options)(*inputs).sample, sample)
