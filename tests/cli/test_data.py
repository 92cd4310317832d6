"""The files, datasets and chats that `prune` and `eval` read."""

import bz2
import gzip
import json
import lzma
import re
import sys
from pathlib import Path

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from hf_sparse.cli.corpus import read_windows, selected_windows
from hf_sparse.cli.data.selection import Selection
from tests.support.commands import TOKENS, words

pytestmark = pytest.mark.usefixtures("datasets")

TEXTS = ["007", "NA", "null", "1.50", "2024-01-01", "True", 'Café, "olé";\nbis']
CELLS = [*TEXTS[:-1], '"Café, ""olé"";\nbis"']
JOINED = "\n\n".join(TEXTS)
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "\n".join(map(json.dumps, RECORDS)).encode()
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}{{ '[' + m.role + ']' + m.content }}{% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
CHAT_TEXT = "[user]Hi[assistant]Yes"
CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: en/a*}, {split: test, path: en/b*}]}
- {config_name: fr, data_files: [{split: dev, path: fr/a*}, {split: extra, path: fr/b*}]}
---
"""


def byte_tokenizer(template=TEMPLATE, adds_bos=True):
    """Every byte is a token, so a window decodes to exactly the text that was read."""
    alphabet = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template
    )


def read(path, template=TEMPLATE, **selection):
    tokenizer = byte_tokenizer(template)
    [window] = selected_windows(Path(path), Selection(**selection), tokenizer, 9999, None)
    return tokenizer.decode(window[1:])


def table(separator, ending="\n"):
    rows = [("id", "Text", "label"), *((str(n), cell, "x") for n, cell in enumerate(CELLS))]
    return "".join(separator.join(row) + "\n" for row in rows).replace("\n", ending)


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


TABLES = {
    "a.csv": table(","),
    "a [1].CSV": table(",", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(";"),
    "a.Tsv": table("\t").encode("utf-16"),
    "a.csv.GZ": gzip.compress(table(",").encode()),
    "one column.csv": "\n".join(["review", *CELLS]),
    "short row.csv": table(",") + "9\n",
    "empty rows.csv": "\n" + table(",") + "\n,,\n9,,x\n",
}
WITHOUT_THE_EXTRA = {
    "a.txt": JOINED,
    "a.txt.gz": gzip.compress(JOINED.encode()),
    "a.jsonl": [None, {"text": None}, *RECORDS, {"text": float("nan")}, {}],
    "a.JSONL.Gz": gzip.compress(LINES),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "lines.json": LINES,
    "lines.csv": LINES,
    "array.json": json.dumps([*RECORDS, None]),
    "indented.Json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_cells_stay_text(name, write):
    assert read(write(name, TABLES[name])) == JOINED


@pytest.mark.parametrize("name", WITHOUT_THE_EXTRA)
def test_text_and_json_need_no_extra(name, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read(write(name, WITHOUT_THE_EXTRA[name])) == JOINED


def test_a_missing_extra_names_the_command(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    for path in (write("a.csv", table(",")), write("a.parquet", b"PAR1"), "me/data"):
        with pytest.raises(ImportError, match=re.escape('pip install "hf-sparse[data]"')):
            read(path)


def test_parquet_is_read_without_its_other_columns(datasets, tmp_path, capsys):
    columns = {"text": [None, *TEXTS], "image": [{"bytes": b"no image", "path": None}] * 8}
    features = datasets.Features(text=datasets.Value("string"), image=datasets.Image())
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.Parquet")
    assert read(tmp_path / "a.Parquet") == JOINED
    assert f"Skipped 1 null record at {tmp_path}/a.Parquet, record 1." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Q,A,text\nwhy,so,no\nhow,,no"),
        ("a.jsonl", [{"Q": "why", "A": "so", "text": "no"}, {"Q": "how", "A": None}]),
    ],
)
def test_chosen_columns_are_joined(name, content, write):
    assert read(write(name, content), columns=["q", "A"]) == "why\n\nso\n\nhow"


def test_a_table_is_read_only_as_far_as_needed(write):
    path = write("a.csv", "text\n" + f"{'a' * 200_000}\n" * 4 + "b,c\n")
    assert read_windows(path, byte_tokenizer(), 8, 2).shape == (2, 8)


@pytest.mark.parametrize(
    ("name", "content", "selection", "message"),
    [
        ("a.csv", "q,a\nb,c", {}, "has no text.*--text-column.*'q', 'a'"),
        ("a.csv", "q,a\nb,c", {"columns": ["z"]}, "has no column 'z'.*'q', 'a'"),
        ("a.csv", "No header here\nb", {}, "has no text.*first row must name"),
        ("a.csv", "text\nb, c\nd", {}, "record 1 cannot be read: it has more cells"),
        ("a.csv", "text\na\nb\nc\nd, e", {}, "record 4 cannot be read.*in quotes"),
        ("a.csv", "id,text\n1,a\n2,b, c\n3,d", {}, "record 2 cannot be read.*in quotes"),
        ("a.tsv", 'text\na\nb\nc\n"d\ne\n"f" g', {}, "record 4 cannot be read.*quotes"),
        ("a.csv", 'text\na\n"b" c', {}, "record 1 or 2 cannot be read.*quotes"),
        ("a.jsonl", [{"messages": [{"role": "user", "body": "a"}]}], {}, "1 has no content"),
        ("a.csv", "text\n", {}, "has no text"),
        ("a.csv", "", {}, "has no text"),
        ("a.csv", b"text\ncaf\xe9", {}, "not UTF-8"),
        ("a.csv", b"text\n" + b"a" * 20_000 + b"\ncaf\xe9", {}, "not UTF-8"),
        ("a.csv", "text\na", {"split": "test"}, "Leave out --split"),
        ("a.txt", "text\na", {"columns": ["text"]}, "Leave out --text-column"),
        ("a.parquet", "text", {}, "cannot be read.*whole"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-20], {}, "cannot be read.*Copy it again"),
        ("a.jsonl", [None, {"text": None}], {}, "has no text"),
        ("a.jsonl", ["a", {"text": 7}], {}, "line 2 has 7 where text belongs"),
        ("a.jsonl", ["a", "\ud83d"], {}, "line 2 has half of a character"),
        ("a.json", '[\n"a",\n{"b": "c"}]', {}, "record 2 has no text.*'b'"),
        ("a.json", '[\n"a"\n"b"]', {}, "line 3 is not JSON"),
        ("a.jsonl", [{"messages": [*CHAT, {"content": "a"}]}], {}, "line 1, message 3 has no role"),
        ("a.jsonl", [[{"from": "Bob", "value": "a"}]], {}, "message 1 is from 'Bob'"),
        ("a.jsonl", [[{"role": "user", "content": 7}]], {}, "message 1 has content that is not"),
        ("a.csv", f'messages\n"{CHAT}"', {}, "record 1 has a chat that is not JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_record(name, content, selection, message, write):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(write(name, content), **selection)


def call(arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [CHAT[0], {"role": "assistant", "content": None, "tool_calls": calls}]


SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]
PARTS = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHATS = [
    ({"messages": CHAT}, CHAT_TEXT),
    ({"conversations": SHARE_GPT}, CHAT_TEXT),
    ({"messages": [CHAT[0] | {"role": "Human"}, CHAT[1] | {"role": "ASSISTANT"}]}, CHAT_TEXT),
    ({"messages": json.dumps(CHAT)}, CHAT_TEXT),
    ({"messages": [{"role": "user", "content": PARTS}]}, "[user]a\nb"),
    ({"messages": call('{"x": 1}'), "tools": TOOLS}, '(f)[user]Hi[assistant]{"x": 1}'),
    ({"messages": call({"x": 1}), "tools": json.dumps(TOOLS)}, '(f)[user]Hi[assistant]{"x": 1}'),
]


@pytest.mark.parametrize(("record", "expected"), CHATS)
def test_chats_from_json_and_from_a_table(record, expected, write, datasets, tmp_path):
    assert read(write("a.jsonl", [{"text": None, **record}])) == expected
    datasets.Dataset.from_list([record]).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == expected


def test_each_template_gets_a_chat_in_the_form_that_it_takes(write):
    path = write("a.jsonl", [call('{"x":1}')])
    assert read(path, "{% for p in messages[0].content %}{{ p.text }}{% endfor %}") == "Hi"
    assert read(path, "{{ '>' + messages[1].tool_calls[0].function.arguments }}") == '>{"x":1}'
    with pytest.raises(ValueError, match="line 1 does not fit.*Roles must alternate"):
        read(path, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match="line 1 is a chat, but the model has no chat template"):
        read(path, None)


def test_no_window_has_two_bos_tokens_in_a_row(write):
    path = write("a.jsonl", [CHAT, "<s>ab"])
    assert read(path) == f"{CHAT_TEXT}\n\nab"
    each_turn = byte_tokenizer("{% for m in messages %}{{ bos_token + m.content }}{% endfor %}")
    windows = read_windows(path, each_turn, 3, 2)
    assert each_turn.batch_decode(windows) == ["<s>Hi", "<s>Ye"]


def test_a_templates_bos_stays_if_the_tokenizer_adds_none(write):
    tokenizer = byte_tokenizer(adds_bos=False)
    [window] = read_windows(write("a.jsonl", [CHAT]), tokenizer, 99, 1)
    assert tokenizer.decode(window) == f"<s>{CHAT_TEXT}"


def test_folders(datasets, write, tmp_path):
    write("csv/train.csv", table(","))
    write("csv/test.csv", "id,Text,label\n1,held out,x")
    assert read(tmp_path / "csv") == JOINED
    assert read(tmp_path / "csv", usual_splits=["test"]) == "held out"
    assert read(write("text/a.txt", "a\r\nb".encode("utf-8-sig")).parent) == "a\n\nb"
    rows = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=rows, test=rows.take(1)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == read(tmp_path / "saved/train") == JOINED
    assert read(tmp_path / "saved", split="test") == TEXTS[0]


@pytest.fixture
def on_the_hub(dataset_hub, datasets, write, tmp_path):
    write("repo/README.md", CARD)
    shards = {"en/a0": words(TOKENS) * 9, "en/a1": "w5", "en/b": words(TOKENS[:40])}
    for name, text in (shards | {"fr/a": "un", "fr/b": "deux"}).items():
        path = write(f"repo/{name}.parquet", "")
        datasets.Dataset.from_dict({"body": [text], "url": ["w1"]}).to_parquet(path)
    dataset_hub.add("me/data", tmp_path / "repo")
    return dataset_hub


def test_a_hub_datasets_config_and_split(on_the_hub):
    assert read("me/data", columns=["body"], config="fr", split="extra") == "deux"
    for selection, message in [
        ({}, "several configs. Pass --dataset-config with one of en, fr"),
        ({"config": "de"}, "no config 'de'. Pass --dataset-config with one of en, fr"),
        ({"config": "fr"}, "no split 'train'. Pass --split with one of dev, extra"),
        ({"config": "en"}, "split train has no text.*'body', 'url'"),
    ]:
        with pytest.raises(ValueError, match=f"me/data.*{message}"):
            read("me/data", **selection)
    with pytest.raises(ValueError, match="me/none cannot be read.*hf auth login"):
        read("me/none")
    on_the_hub.requests.clear()
    with pytest.raises(FileNotFoundError, match="is not a file"):
        read("data/train.txt")
    assert on_the_hub.requests == []


def test_the_commands_stream_a_hub_dataset(on_the_hub, dense, text, run, write, tmp_path):
    recipe = write("a.yaml", "calibration: me/data\ndataset_config: en\ntext-column: body")
    flags = ["--method", "wanda", "--sparsity", "2:4", "--samples", 3, "--length", 16]
    run("prune", dense, tmp_path / "hub", *flags, "--config", recipe)
    run("prune", dense, tmp_path / "file", *flags, "--calibration", text)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("hub", "file")]
    assert weights[0] == weights[1]
    fetched = {path.rpartition("/")[2] for path in on_the_hub.requests if "/resolve/" in path}
    assert "a0.parquet" in fetched and "a1.parquet" not in fetched

    flags = ["--dataset-config", "en", "--text-column", "body", "--length", 16, "--json"]
    told = run("eval", dense, "--text", "me/data", *flags)
    assert json.loads(told.out)["windows"] == 2 and "the test split of me/data" in told.err


@pytest.mark.parametrize("column", ["dialog", "text"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_string_of_json_is_a_chat_in_any_column_but_text(column, is_named, write):
    quoted = json.dumps(CHAT).replace('"', '""')
    found = read(write("a.csv", f'{column}\n"{quoted}"\n'), columns=[column] * is_named)
    assert found == (json.dumps(CHAT) if column == "text" else CHAT_TEXT)


@pytest.mark.parametrize("record", [CHAT, {"text": "", "messages": CHAT}])
def test_chats_on_the_lines_of_a_json_file(record, write):
    assert read(write("a.json", [record] * 2)).replace("<s>", "") == f"{CHAT_TEXT}\n\n{CHAT_TEXT}"
