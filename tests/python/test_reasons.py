"""The contract, the exceptions and the manual must each agree with the table of reasons."""

import re
from typing import NamedTuple

import pytest
from vectors import ROOT

from rondo import _retry, errors
from rondo.v1 import rondo_pb2 as pb


class Row(NamedTuple):
    camel_name: str
    name: str
    code: str
    finality: str


def upper(camel):
    return re.sub(r"\B([A-Z])", r"_\1", camel).upper()


def read(path):
    return (ROOT / path).read_text()


ROWS = [
    Row(camel, name.upper(), upper(code), finality)
    for camel, name, code, finality in re.findall(
        r'ROW\(k(\w+),[\s\\]+"(\w+)",[\s\\]+k(\w+),[\s\\]+k(\w+)\)', read("proto/reasons.h")
    )
]
CODES = {row.name: row.code for row in ROWS}


def test_the_contract_has_each_reason_in_order_with_its_code():
    assert pb.Reason.items()[1:] == [(f"REASON_{row.name}", i) for i, row in enumerate(ROWS, 1)]
    comment = r"// ([A-Z_]+)[:.].*\n(?: *//.*\n)* *REASON_(\w+) ="
    stated = re.findall(comment, read("proto/rondo/v1/rondo.proto"))
    assert {name: code for code, name in stated} == CODES


def test_the_manual_has_each_reason_under_its_code():
    section = read("docs/api.md").partition("## Errors")[2].partition("\n## ")[0]
    stated, code = {}, None
    for first, names in re.findall(r"^\| (?:`(\w+)` )?\| (`.*?`) \|", section, re.MULTILINE):
        code = first or code
        stated |= dict.fromkeys(re.findall(r"\w+", names), code)
    assert stated == CODES


def test_each_exception_has_a_row():
    found = {error.__name__ for error in errors.RondoError.__subclasses__() if error.reason}
    assert found == {f"{row.camel_name}Error" for row in ROWS}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_exception_is_retried_as_its_row_says(row):
    error = getattr(errors, f"{row.camel_name}Error")()
    assert error.reason == f"REASON_{row.name}"
    assert _retry.is_transient(error) == (row.finality == "Transient")
    assert _retry.leaves_doubt(error) == (row.finality != "Final")
