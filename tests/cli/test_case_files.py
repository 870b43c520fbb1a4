"""Tables of cases, as people type them and as spreadsheets save them."""

import csv
import io
import zipfile

import pytest
from invoke import fails, packmul, report

NAMES = ["class", "type", "m", "n", "k", "batch", "experts", "used", "note", "target"]
ROWS = [
    ["decode", "q8_0", 8, 1, 32, 1, 0, 0, "-", 15.5],
    ["attention", "f16", 4, 2, 64, 3, 0, 0, "-", 7],
    ["moe", "q8_0", 16, 3, 96, 1, 9, 4, "-", 1234.5],
]
FIELDS = ["class", "format", "m", "n", "k", "batch", "experts", "used", "target_microseconds"]
CASES = [[*row[:8], row[9]] for row in ROWS]


def saved(rows=(NAMES, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def with_notes(*notes):
    return [NAMES, *([*row[:8], note, row[9]] for row, note in zip(ROWS, notes, strict=True))]


TABS = saved(delimiter="\t", lineterminator="\n")
NOTES = with_notes('a 12" wafer; cut,\nand\tso on', "", "two words")
SAME_TABLE = {
    "windows": "\ufeff" + saved(delimiter="\t"),
    "old mac": TABS.replace("\n", "\r"),
    "no last line end": TABS.rstrip(),
    "commas": saved(),
    "commas and spaces": saved().replace(",", " , "),
    "decimal commas": "sep=;\r\n" + saved(delimiter=";").replace(".", ","),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "notes": saved(NOTES),
    "notes between tabs": saved(NOTES, delimiter="\t"),
    "capitals": saved([[name.upper() for name in NAMES], *ROWS]),
    "another order": saved([row[::-1] for row in (NAMES, *ROWS)]),
    "another order in a comment": "# " + saved([row[::-1] for row in (NAMES, *ROWS)]),
    "saved comments": saved([['# Say "m, n, k", then stop', ""], ["# class", *NAMES[1:]], *ROWS]),
    "quoted comments": saved([["# class", *NAMES[1:]], *ROWS], quoting=csv.QUOTE_ALL),
    "prose": TABS.replace("\n", '\n# A "type has m and n and k, as a batch of experts does\n', 1),
    "title": saved([["Cases of March 2031", "", ""], [""] * 10, NAMES, *ROWS, [""] * 10]),
    "empty columns around": saved([["", *row, "", ""] for row in (NAMES, *ROWS)], delimiter="\t"),
    "index column": saved([[i or "", *row] for i, row in enumerate((NAMES, *ROWS))]),
    "whole numbers with decimals": TABS.replace("\t0\t0", "\t0.0\t0,00").replace("96", "96.0"),
    "no-break spaces": TABS.replace("\t", "\u00a0\t\u00a0"),
    "aligned by spaces": TABS.expandtabs(12),
    "aligned by tabs": TABS.replace("moe\t", "moe\t\t"),
    "a header aligned by tabs": TABS.replace("\tm\t", "\tm\t\t").replace("\t8\t", "\t8\t\t"),
    "blanks and tabs": TABS.replace("\t", " ", 9).replace("\t1\t", " 1 "),
}


def read(tmp_path, text):
    (tmp_path / "cases").write_bytes(text.encode())
    rows = report("bench", "--cases", tmp_path / "cases", "--startup", "--seconds", "1e-9")
    return rows["startups"]


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_way_to_save_a_table_gives_the_same_shapes(tmp_path, name):
    found = [[row[key] for key in FIELDS[1:8]] for row in read(tmp_path, SAME_TABLE[name])]
    assert found == [case[1:8] for case in CASES]


def test_classes_and_times_survive_too(tmp_path):
    """One file holds several tables, as these fields show only in a run that takes longer."""
    names = ["decimal commas", "another order", "all quoted", "notes", "no-break spaces"]
    (tmp_path / "cases").write_bytes("".join(SAME_TABLE[name] for name in names).encode())
    rows = report("bench", "--cases", tmp_path / "cases", "--seconds", "1e-9")["results"]
    assert [[row[key] for key in FIELDS] for row in rows] == CASES * len(names)


@pytest.mark.parametrize("separator", [" ", "   ", "\t", ",", ";"])
def test_a_table_needs_no_header_and_no_last_columns(tmp_path, separator):
    lines = [row[:count] for row, count in zip(ROWS, (5, 6, 8), strict=True)]
    text = "".join(separator.join(map(str, line)) + "\n" for line in lines)
    found = [[row[key] for key in FIELDS[1:8]] for row in read(tmp_path, text)]
    assert found == [case[1:8] for case in CASES]


def test_attention_in_capitals_is_attention(tmp_path):
    (tmp_path / "cases").write_text("Attention q8_0 8 1 32 2\n")
    assert "attention takes f32" in fails("bench", "--cases", tmp_path / "cases")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("decode\tf16\t48\t\t256\t1\t0\t0\n", 1, "the cell for n is empty"),
        (TABS.replace("\t1\t9", "\t\t9"), 4, "the cell for batch is empty"),
        (saved(NOTES).replace(",3,0,0", ",3,,0"), 4, "the cell for experts is empty"),
        (TABS.replace("attention", ""), 3, "the cell for class is empty"),
        (TABS.replace("\t2\t", "\t\t").expandtabs(12), 3, "blanks do not show which are empty"),
        (saved().replace("15.5", "15,5"), 2, "11 cells, but there are 10 columns"),
        ("decode f16 48 1 256 1 0 0 15.5\n", 1, "unless a header names more"),
        (TABS.replace("\t96", "\t4,096"), 4, "k is '4,096'"),
        (TABS.replace("\t96", "\t4.000"), 4, "k is '4.000'"),
        (TABS.replace("1234.5", "1,234"), 4, "may or may not group thousands"),
        (saved(delimiter=";").replace("1234.5", "1.234"), 4, "may or may not group thousands"),
        (TABS.replace("1234.5", "#DIV/0!"), 4, "target is '#DIV/0!'"),
        (TABS.replace("1234.5", "inf"), 4, "target is 'inf'"),
        (TABS.replace("note", "M"), 1, "names m twice"),
        (TABS.replace("\tn\t", "\ttokens\t"), 1, "lacks the column n"),
        (TABS.replace("moe", '"moe'), 4, "a quote is never closed"),
        (TABS.replace("moe", "moe" * 11), 4, "longer than 31 bytes"),
        (TABS.replace("moe", "moe" * 3000), 4, "too long"),
        (TABS + "a\t" * 300, 5, "over 256 cells"),
        ("decode f16 48\n" + "decode f16 48 1 256\n" + TABS, 1, "lacks n"),
        ("decode f16 48 1 256\n" + "decode f16 48\n" + TABS, 2, "lacks n"),
        ("decode f17 48 1 256\n" + TABS, 1, "f17"),
        ("Some notes\n", 1, "lacks m"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_in_doubt_is_refused_with_its_line(tmp_path, text, line, words):
    (tmp_path / "cases").write_bytes(text.encode())
    message = fails("bench", "--cases", tmp_path / "cases")
    assert f"cases:{line}: " in message
    assert words in message


def test_a_misspelled_column_is_pointed_out(tmp_path):
    (tmp_path / "cases").write_text("type m n k expert cuda\nf16 8 1 32 4 7\n")
    result = packmul("explain", "--cases", tmp_path / "cases", "--estimates")
    (warning,) = result.stderr.decode().splitlines()
    assert warning.endswith("cases:1: passing over the column 'expert'; did you mean 'experts'?")


def test_files_that_are_not_utf8_text_are_named(tmp_path):
    path = tmp_path / "cases"
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        path.write_text(TABS, encoding)
        assert "UTF-16 text: save it as UTF-8" in fails("bench", "--cases", path)
    with zipfile.ZipFile(path, "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    assert "a workbook" in fails("bench", "--cases", path)
