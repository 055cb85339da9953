"""CSV as people save it gives the clean file's result, or a message that names the cause."""

from pathlib import Path

import pytest

CLEAN = "id,region,pred,price\n1,north,1.5,1200.25\n2,süd,2.25,3.5\n3,north,-0.5,0.75\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
NORTH, SOUTH = 1198.75 + 1.25, 1.25
EVAL = "eval mae a.csv prediction=pred target=price"

SAME = {
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "semicolons and points": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "typographic minus": CLEAN.replace("-", "−"),
    "exponents": GERMAN.replace("2,25", "2,25E+00"),
    "title": "Prices, second try\n\n" + CLEAN,
    "padded title": "Prices;;;\n;;;\n" + GERMAN,
    "title that names a column": "Target,price\nEpochs,10\n" + CLEAN,
    "title with a stray quote": '"Prices\n' + CLEAN,
    "markdown's fence": f"```csv\n{CLEAN}```\n",
    "banner": "#" * 80 + "\n" + CLEAN,
    "name over two lines": CLEAN.replace("id,", '"the\nid",'),
    "excel's hint": "sep=;\n" + GERMAN,
    "groups above the names": ",,model,truth\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n   \n,,,\n"),
    "letter case and spaces": CLEAN.replace("region,pred,price", " Region ,PRED\xa0, Price"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("north", '"north"'),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below the header": CLEAN.replace("5\n", "5,,\n"),
    "trailing comma in the header": CLEAN.replace("price", "price,"),
    "totals": CLEAN + "Total,,3.25,1204.5\n",
    "averages": GERMAN + ";Average;1,083;401,5\n\n",
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "text over two lines": CLEAN.replace("\n1,", '\n"1,\n""one""",'),
    "everything": ("\ufeffExport\n\n" + GERMAN.replace("pred", "Pred ") + ";;;\n").replace("\n", "\r\n"),
}


def save(content):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("name", SAME)
def test_the_clean_files_result(lossd, name):
    save(SAME[name])
    reply = lossd(f"{EVAL} --by region --worst 1 --json").json
    assert [(it["group"], it["sum"], it["count"]) for it in reply["groups"]] == [
        ("north", NORTH, 2),
        ("süd", SOUTH, 1),
    ]
    assert (reply["value"], reply["skipped"], reply["worst"][0]["row"]) == ((NORTH + SOUTH) / 3, 0, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("pred,price\n,\n", "no rows"),
        ("1.5,2.5\n3.5,4.5\n", "is its header missing?"),
        ("pred,prise\n1,2\n", "did you mean prise?"),
        ("pred,price,price\n1,2,3\n", "2 such columns"),
        ("Pred,PRED,price\n1,2,3\n", "2 such columns (Pred, PRED)"),
        ("1,2\n3,4\npred,price\n5,6\n", "line 1 looks like data, but the header is below it, on line 3"),
        ("pred;price\n1.234;2\n", "row 1 (line 2), column pred: '1.234' could be 1.234 or 1234"),
        ('pred,price\n1,2\n3,"1,234"\n', "row 2 (line 3), column price: '1,234' could be 1.234 or 1234"),
        ('pred,price,note\n1,2,"open\n3,4,x\n', 'a quote (") on line 2 is never closed'),
        ('pred,price,note\n1,2,"\n3,4,x\n5,6,"\n', 'a quote (") on line 2 runs on'),
    ],
)
def test_what_skipping_cannot_mend(lossd, content, message):
    save(content)
    assert message in lossd(f"{EVAL} --missing skip").error


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("4,x,,1", "column pred: the cell is empty"),
        ("4,x,1,n/a", "column price: 'n/a' is not a number"),
        ("4,x,NaN,1", "column pred: 'NaN' is not a number"),
        ("4,x,12%,1", "'12%' is not a number"),
        ("4,x,1.2.3,1", "'1.2.3' is not a number"),
        ("4,x,1 2,1", "'1 2' is not a number"),
        ("4,x,0x10,1", "'0x10' is not a number"),
        ('4,x,"2,5",1', "'2,5' has a decimal comma, unlike the file's other numbers"),
        ("4,x,2,5,1", "it has 5 cells, but the header has 4"),
        ("4,x,2", "it has 3 of 4 cells, and no price"),
        ("id,region,pred,price", "'pred' is not a number"),
    ],
)
def test_a_bad_row_is_named_or_skipped(lossd, row, message):
    save("Title\n" + CLEAN.replace("\n3,", f"\n\n{row}\n3,"))
    error = lossd(EVAL).error
    assert "row 3 (line 6)" in error
    assert message in error
    skipping = lossd(f"{EVAL} --missing skip --json")
    assert (skipping.json["sum"], skipping.json["skipped"]) == (NORTH + SOUTH, 1)
    assert "skipped 1 row " in skipping.err


def test_skipping_every_row_is_an_error(lossd):
    save("pred,price\n$1,2\n$3,4\n")
    assert "all 2 were skipped" in lossd(f"{EVAL} --missing skip").error


@pytest.mark.parametrize(
    ("content", "flag", "expected"),
    [
        ("pred;price\n1.234;0\n", "--decimal point", 1.234),
        ("pred;price\n1.234;0\n", "--decimal comma", 1234),
        ("pred;price\n1,234;0\n", "", 1.234),
        ("pred;price\n1.234;0,5\n", "", 1233.5),
        ("pred;price\n1.234;0.125\n", "", 1.109),
        ("pred,price\n1.234,0\n", "", 1.234),
        ('pred,price\n"1,234",0.5\n', "", 1233.5),
        ("pred,price\nTRUE,False\n", "", 1),
    ],
)
def test_the_decimal_mark(lossd, content, flag, expected):
    save(content)
    assert lossd(f"{EVAL} {flag} --json").json["value"] == pytest.approx(expected)


def test_a_row_that_is_only_called_total_counts(lossd):
    save(CLEAN + "4,Total,3.25,5.25\n")
    ran = lossd(f"{EVAL} --json")
    assert ran.json["sum"] == NORTH + SOUTH + 2
    assert "does not add up, so it counts" in ran.err


def test_a_repeated_label_is_never_taken_for_totals(lossd):
    save("grade,pred,price\naverage,1,2\ngood,3,4\naverage,2,3\n")
    ran = lossd(f"{EVAL} --json")
    assert (ran.json["count"], ran.err) == (3, "")


def test_another_encoding_keeps_labels_apart_until_it_is_named(lossd):
    save("g,pred,price\nsüd,1,2\nsäd,1,3\n".encode("cp1252"))
    for flag, labels in (("", ["s\\xe4d", "s\\xfcd"]), ("--encoding cp1252", ["säd", "süd"])):
        assert [it["group"] for it in lossd(f"{EVAL} --by g {flag} --json").json["groups"]] == labels


@pytest.mark.usefixtures("small_batches")
def test_places_stay_right_across_chunks(lossd):
    rows = [f'"line\nbreak\n{i}";{i};{i + 2}\n\n' for i in range(900)]
    save("note;pred;price\n" + "".join(rows) + "x;0,5;3\nx;?;1\n")
    assert "row 902 (line 3603), column pred: '?'" in lossd(EVAL).error
    reply = lossd(f"{EVAL} --missing skip --json").json
    assert (reply["sum"], reply["count"]) == (1802.5, 901)


def test_an_underscore_stands_for_a_space_unless_a_column_has_it(lossd):
    save("New Price,old price,old_price\n5,1,2\n")
    assert lossd("eval mae a.csv prediction=new_price target=old_price --json").json["value"] == 3
