import json

import pytest
import tokenizers
import torch

from nybble.errors import ModelError
from nybble.models.calibrate import texts

from support import tiny_models

LINES = ["Zoë's first line", "a second\u2028line", "第三"]
RECORDS = "\n".join(json.dumps({"id": "7", "text": line}, ensure_ascii=False) for line in LINES)
CHAT = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    def read(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        return texts.read_documents(tmp_path / name)

    assert read("plain.txt", "\n".join(LINES) + "\n\n") == ["\n".join(LINES)]
    spaced = "\n \n" + RECORDS.replace("\n", "\n\n") + "\n"
    assert read("a.jsonl", spaced) == read("a.txt", spaced) == read("a.json", spaced) == LINES


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '"one"\n{"content": "two"}\n{"text": null}', ["one", "two"]),
        ("a.jsonl", '{"question": "Why?", "score": 3, "answer": "So."}', ["Why?\nSo."]),
        ("a.jsonl", json.dumps({"messages": CHAT}), [CHAT]),
        ("a.jsonl", r'{"text": "half \ud83d"}', ["half ?"]),
        ("a.jsonl", json.dumps([{"text": "one"}, "two"], indent=2), ["one", "two"]),
        ("a.txt", '{braces} in prose\n"and a quote"', ['{braces} in prose\n"and a quote"']),
    ],
)
def test_kinds_of_record(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert texts.read_documents(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n\r\n", "holds no text"),
        (b'{"text": ""}\n{"tokens": [1, 2]}', "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3 of .* is not JSON"),
        ("café crème".encode("cp1252"), "not UTF-8 or UTF-16"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (None, "No such file"),
    ],
)
def test_unusable_files(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        texts.read_documents(tmp_path / "file")


def test_a_chat_goes_through_the_template_if_there_is_one():
    model = tiny_models.llama()
    for chat, expected in (True, [[2, 5]]), (False, [[5, 6]]):
        assert (
            texts.sample_windows([CHAT], tiny_models.tokenizer(chat), model, 99).tolist()
            == expected
        )


def test_windows_come_from_all_over_a_long_text():
    text = "".join(f"w{index} " * 20_000 for index in range(4))
    windows = texts.sample_windows([text], tiny_models.tokenizer(), tiny_models.llama(), 256)
    assert windows.shape == (4, 64)
    assert windows.mode().values.tolist() == [4, 5, 6, 7]


def test_each_window_opens_as_the_tokenizer_would_open_it():
    tokenizer, model, text = tiny_models.tokenizer(), tiny_models.llama(), tiny_models.text(100)
    tokens = tokenizer(text)["input_ids"]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<eos> $A", special_tokens=[("<eos>", 1)]
    )
    expected = [[1, *tokens[:63]], [1, *tokens[63:]]]
    assert [x[0].tolist() for x in texts.leading_windows([text], tokenizer, model, 999)] == expected
    sampled = texts.sample_windows([text], tokenizer, model, 999)
    assert torch.equal(sampled, torch.tensor([expected[0], [1, *tokens[-63:]]]))


def test_the_built_in_texts_share_no_phrase():
    def phrases(path):
        words = path.read_text(encoding="utf-8").split()
        return {tuple(words[start : start + 6]) for start in range(len(words))}

    assert not phrases(texts.CALIBRATION_TEXT) & phrases(texts.EVALUATION_TEXT)
