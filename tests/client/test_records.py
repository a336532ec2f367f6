"""A file gives the same rows however it was saved, or an error that names the line and the cause."""

import json

import pytest

from lockstep.client.errors import DataError
from lockstep.client.records import parse_records

COLUMNS = {"question": ("problem",), "answer": ()}
ROWS = [{"question": 'Is "a, b; c"\nré\u2028el?', "answer": "None"}, {"question": "2 + 2", "answer": "4"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"Is ""a, b; c""\nré\u2028el?"{0}None\n2 + 2{0}4\n'
CSV = "question,answer\n" + BODY.format(",")


def read(name, data, **options):
    records = parse_records(name, data if isinstance(data, bytes) else data.encode(), COLUMNS, **options)
    return [{column: record.text(column) for column in COLUMNS} for record in records]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\n \n" + JSONL.replace("}\n", "}\n\n").rstrip()),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL.replace('"question"', '" Problem"').replace('"4"', "4")),
        ("a.txt", json.dumps(ROWS)),
        ("a.csv", CSV),
        ("a.csv", "QUESTION;Answer\n" + BODY.format(";")),
        ("a.csv", "sep=|\nquestion|answer\n" + BODY.format("|")),
        ("a.tsv", "question\tanswer\t\n\t\t\n" + BODY.format("\t")),
        ("a.csv", "My export\n\n" + CSV + ",\n"),
        ("a.csv", "question, answer\n" + BODY.format(", ")),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_same_rows(name, text, encoding, newline):
    assert read(name, text.replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_wide_encodings_with_and_without_a_mark(encoding, mark):
    assert read("a.csv", (mark + CSV).encode(encoding)) == ROWS
    assert read("a.jsonl", (mark + JSONL).encode(encoding)) == ROWS


def test_a_header_may_be_optional():
    assert read("a.csv", BODY.format(";"), header_is_optional=True) == ROWS
    assert read("a.csv", CSV, header_is_optional=True) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", "\n\n", "a.jsonl has no rows"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: not valid JSON: Unterminated string"),
        ("a.jsonl", JSONL + '\n{"question": "q"}', "line 4: 'answer' is missing; the row has 'question'"),
        ("a.jsonl", '{"question": " ", "answer": 1}', "line 1: 'question' is empty"),
        ("a.jsonl", '{"question": ["q"], "answer": 1}', "line 1: 'question' must be text"),
        ("a.jsonl", '{"question": "\\ud800", "answer": 1}', "line 1: 'question' is not valid Unicode"),
        ("a.jsonl", '{"question": "q", "answer": 1, "Answer": 2}', "line 1: 'answer' is given twice"),
        ("a.jsonl", '{"question": NaN, "answer": 1}', "line 1: 'question' is missing"),
        ("a.json", '[\n"text"]', "line 2: a row must be a JSON object"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.csv", "question,answer\n\nré,1".encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
        ("a.csv", CSV.encode("utf-16")[:-1], "save the file as UTF-8"),
        ("a.csv", "question,reply\nq,1", "line 1: the header has no column 'answer'"),
        ("a.csv", CSV + "1,000 + 1,1001", "line 5: the row has 3 cells, not 2"),
        ("a.csv", CSV + '"open,1\nq,2', "line 5: a quotation mark is unmatched"),
        ("a.parquet", b"PAR1\x15", "is a Parquet file"),
    ],
)
def test_errors(name, data, message):
    with pytest.raises(DataError, match=message):
        read(name, data)
