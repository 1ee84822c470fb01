"""GGUF files: blocks against the `gguf` package, and models against llama.cpp's converter."""

import json

import gguf
import huggingface_hub
import pytest
import torch

import nybble
from nybble.cli import main
from nybble.errors import ModelError
from nybble.models.evaluate.candidates import load_candidate
from nybble.models.hub.sources import Source
from nybble.models.quantize.report import model_bytes
from nybble.models.readers.gguf import blocks

from support import tiny_models
from support.numerics import assert_same_bits
from support.published import FIXTURES, random_blocks, values_of, write_gguf

pytestmark = pytest.mark.usefixtures("one_thread")
LOGITS = json.loads((FIXTURES / "gguf/logits.json").read_text())


def loaded(name):
    return nybble.load_model(name, device="cpu").model


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_blocks_decode_to_the_bits_of_the_gguf_package(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE", 1000)
    stored = random_blocks(kind, 7, 512)
    weight = blocks.packed_matrix("w", kind, torch.from_numpy(stored))
    expected = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
    assert_same_bits(nybble.ops.dequantize(weight, torch.float32), expected)
    assert sum(tensor.nbytes for tensor in weight.tensors) < 1.03 * stored.nbytes


@pytest.mark.parametrize("family", LOGITS)
def test_a_converted_model_gives_the_logits_of_its_original(family):
    logits = loaded(FIXTURES / f"gguf/{family}.gguf")(tiny_models.tokens()).logits[0, -1, :16]
    torch.testing.assert_close(logits, torch.tensor(LOGITS[family]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("experts", [0, 3])
def test_every_weight_stays_packed_and_in_its_place(experts, tmp_path):
    kinds = ["Q6_K", "Q4_K", "Q5_0", "Q8_0", "Q4_1", "Q5_K", "Q5_K", "Q4_0"]
    values = write_gguf(file := tmp_path / "model.gguf", kinds, experts)
    model, block = loaded(file), "model.layers.0"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model_bytes(model) < 1.03 * file.stat().st_size
    assert_same_bits(values_of(model, "lm_head"), values["token_embd"])
    keys = values["blk.0.attn_k"].view(2, 64, 256)
    halves = torch.cat([keys[:, ::2], keys[:, 1::2]], 1).flatten(0, 1)
    assert_same_bits(values_of(model, f"{block}.self_attn.k_proj"), halves)
    if experts:
        both = torch.cat([values["blk.0.ffn_gate_exps"], values["blk.0.ffn_up_exps"]], 1)
        assert_same_bits(values_of(model, f"{block}.mlp.experts.gate_up_proj"), both)


def test_types_that_cannot_stay_packed_are_scored_as_floats(tmp_path, capsys):
    kinds = ["Q6_K", "Q2_K", "IQ2_S", "IQ3_S", "Q3_K", "IQ4_NL", "Q4_0"]
    values = write_gguf(file := tmp_path / "model.gguf", kinds)
    block = load_candidate(Source(str(file)), torch.device("cpu")).model.model.layers[0]
    keys = values["blk.0.attn_k"].view(2, 64, 256)
    halves = torch.cat([keys[:, ::2], keys[:, 1::2]], 1).flatten(0, 1)
    assert_same_bits(block.self_attn.k_proj.weight, halves)
    assert_same_bits(block.self_attn.o_proj.weight, values["blk.0.attn_output"])
    assert main(["eval", str(file), "--max-tokens", "16", "--json", "--device", "cpu"]) == 0
    figures, notes = capsys.readouterr()
    assert json.loads(figures)["bytes"] == file.stat().st_size
    assert "expanded IQ2_S, IQ3_S, IQ4_NL, Q2_K, Q3_K to floats" in notes
    assert main(["generate", str(file), "w1", "--device", "cpu"]) == 1
    assert "is Q2_K, and nybble reads only" in capsys.readouterr().err


def test_a_folder_or_a_repository_gives_its_usual_file_with_all_parts(tmp_path, monkeypatch):
    write_gguf(tmp_path / "m-Q8_0.gguf", ["Q8_0"])
    values = write_gguf(tmp_path / "m-Q4_K_M.gguf", ["Q4_K"], split_max_tensors=6)
    names = [file.name for file in tmp_path.iterdir()]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: tmp_path / name)
    for name in (tmp_path, "some/m-GGUF", "some/m/m-Q4_K_M-00002-of-00002.gguf"):
        found = values_of(loaded(name), "model.layers.0.mlp.down_proj")
        assert_same_bits(found, values["blk.0.ffn_down"])
    (tmp_path / "m-Q4_K_M-00002-of-00002.gguf").rename(tmp_path / "other-q4_k_m.gguf")
    with pytest.raises(ModelError, match="name one, as in"):
        loaded(tmp_path)
    with pytest.raises(ModelError, match=r"its part m-Q4_K_M-00002-of-00002\.gguf is missing"):
        loaded(tmp_path / "m-Q4_K_M-00001-of-00002.gguf")


def test_a_bad_file_is_explained(tmp_path):
    write_gguf(file := tmp_path / "model.gguf", ["Q4_0"])
    whole = file.read_bytes()
    for data, cause in (
        (whole[:-9000], "blk.0.ffn_down.weight: the file is cut short"),
        (whole[:1800], "cannot read the header of model.gguf: the file is cut short"),
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (whole.replace(b"block_count", b"block_cOunt"), "its metadata lack block_count"),
        (whole.replace(b"attn_v.", b"attn_w."), "lacks 1 weights: model.layers.0.self_attn.v_proj"),
    ):
        file.write_bytes(data)
        with pytest.raises(ModelError, match=cause):
            loaded(file)
    for arguments, cause in (
        ((["Q4_0", "Q2_K"],), "blk.0.attn_q.weight is Q2_K, and nybble reads only Q4_0"),
        ((["Q4_0"], 0, "rwkv7"), "its architecture is 'rwkv7'"),
        ((["Q4_0", "Q8_0"], 2), "parts of blk.0.ffn_up_exps.weight differ"),
    ):
        write_gguf(file, *arguments)
        with pytest.raises(ModelError, match=cause):
            loaded(file)
    with pytest.raises(ModelError, match="there is no file"):
        loaded(tmp_path / "none.gguf")
