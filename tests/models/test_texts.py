import csv
import io
import json
import os
import tracemalloc

import pyarrow
import pytest
import tokenizers
import torch
from pyarrow import parquet

from nybble.errors import ModelError
from nybble.models.calibrate import documents, records, texts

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
        (b'{"text": "", "source": "web"}', "holds no text; give --field"),
        (b'{"tokens": [1, 2], "source": "web"}', r"record 1 .* \(tokens, source\); give --field"),
        (b'{"text": "a"}\n{"text": "a", "content": "b"}', r"record 2 .* \(text, content\)"),
        (b'{"title": "a", "body": "b"}', r"\(title, body\)"),
        (b'{"source": "web", "score": 3}', r"\(source, score\)"),
        (b'{"messages": [{"human": "a"}]}', "messages is not a text, a chat or token ids"),
        (b'{"text": "a"}\n{"input_ids": [4]}', "mixes token ids and text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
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


PARTS = [
    {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "w1"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "w2"}], "tool_calls": None},
]


@pytest.mark.parametrize(
    ("record", "field", "expected"),
    [
        ({"text": "", "content": "one"}, None, "one"),
        ({"Sentence": "one", "label": "good", "idx": 3}, None, "one"),
        ({"messages": PARTS, "prompt": "w1"}, None, CHAT),
        (
            {"conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
            None,
            CHAT,
        ),
        ({"prompt": "The sky is", "completion": " blue."}, None, "The sky is blue."),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, None, CHAT),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": CHAT[:1]}, None, CHAT),
        ({"prompt": "w1", "chosen": CHAT, "rejected": CHAT[:1]}, None, CHAT),
        ({"prompt": CHAT[:1]}, None, CHAT[:1]),
        ({"instruction": "Add.", "input": "", "output": "3"}, None, "Add.\n3"),
        ({"input_ids": [4, 5, 0], "attention_mask": [1, 1, 0], "source": "web"}, None, [4, 5]),
        ({"title": "a", "body": "b", "text": "c"}, "title, body", "a\nb"),
        ({"translation": {"de": "eins", "en": "one"}}, "translation.en", "one"),
    ],
)
def test_the_records_of_datasets_and_trl(tmp_path, record, field, expected):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    for source in tmp_path / "a.jsonl", tmp_path / "a.parquet", [record]:
        assert texts.read_documents(source, field) == [expected]


ROWS = [{"id": str(number), "text": text} for number, text in enumerate(['a, "b";\nc', *LINES])]


def write_rows(path, rows):
    kind = path.name.split(".")[1]
    if kind == "parquet":
        return parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    if kind == "arrow":
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table, 1000)
    text = io.StringIO("\n".join(map(json.dumps, rows)) if kind == "jsonl" else "")
    if kind == "json":
        json.dump({"data": rows} if "wrapped" in path.name else rows, text, indent=1)
    elif kind != "jsonl":
        delimiter = "\t" if kind == "tsv" else ";" if "excel" in path.name else ","
        writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    with pyarrow.output_stream(path) as file:  # compresses by the name's ending
        file.write(text.getvalue().encode("utf-8-sig" if "excel" in path.name else "utf-8"))


@pytest.mark.parametrize(
    "name",
    [
        "a.csv",
        "excel.csv",
        "a.tsv",
        "a.csv.gz",
        "a.jsonl.bz2",
        "a.jsonl.zst",
        "a.json",
        "wrapped.json",
        "a.parquet",
        "a.arrow",
    ],
)
def test_kinds_of_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "_PIECE", 32)  # so that records span pieces
    write_rows(tmp_path / name, [*ROWS, {"id": "9", "text": ""}])
    found = texts.read_documents(tmp_path / name)
    assert found == [row["text"] for row in ROWS]
    assert found.description(tiny_models.tokenizer()) == (
        f"read 4 records of {tmp_path / name}: field text; no chat template applied; "
        "1 records without text left out"
    )
    with pytest.raises(ModelError, match="no field 'body', only id, text"):
        texts.read_documents(tmp_path / name, "body")
    if "parquet" in name or "arrow" in name:
        assert texts.read_documents(tmp_path) == found
    if not name.endswith("sv"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
        with pytest.raises(ModelError, match=name):
            texts.read_documents(tmp_path / name)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_memory_follows_the_tokens_and_not_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "_LEAST_KEPT", 100_000)
    monkeypatch.setattr(records, "_PIECE", 8192)
    rows = [{"text": f"w{number // 100} " * 3000} for number in range(400)]
    if name == "a.txt":
        (tmp_path / name).write_text("".join(row["text"] for row in rows))
    else:
        write_rows(tmp_path / name, rows)
    tracemalloc.start()
    try:
        spread = texts.read_documents(tmp_path / name, tokens=256)
        leading = texts.read_documents(tmp_path / name, tokens=256, leading=True)
        assert tracemalloc.get_traced_memory()[1] < 1.5e6  # of 3.6e6 characters
    finally:
        tracemalloc.stop()
    assert (len(leading), leading.is_whole) == (1, False)
    windows = texts.sample_windows(spread, tiny_models.tokenizer(), tiny_models.llama(), 256)
    assert {document.split()[1] for document in spread} == {"w0", "w1", "w2", "w3"}
    assert windows.shape == (4, 64)


def test_a_table_whose_first_line_is_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Report,\nid,text\n1,one\n")
    with pytest.raises(ModelError, match=r"line 2 .* the first line must name the columns"):
        texts.read_documents(tmp_path / "a.csv")


def test_token_ids_and_parts_give_the_windows_of_their_text():
    tokenizer, model = tiny_models.tokenizer(), tiny_models.llama()
    for record, says in [
        ({"input_ids": [2, 5], "source": "web"}, "field input_ids; token ids"),
        ({"messages": PARTS}, "field messages; chat template applied; parts other than text"),
    ]:
        found = texts.read_documents([record])
        assert texts.leading_windows(found, tokenizer, model, 9)[0].tolist() == [[2, 5]]
        assert says in found.description(tokenizer)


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
