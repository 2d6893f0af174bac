"""The contract's table of reasons, and the exceptions and the manual that follow from it."""

import pickle
import re
import traceback

import grpc
import pytest
from reasons import CONTRACT, read_reasons
from vectors import ROOT

from rondo import errors
from rondo.v1 import rondo_pb2 as pb

REFUSALS = [error for error in errors.RondoError.__subclasses__() if error.reason]


def test_each_reason_has_an_exception():
    assert [error.reason for error in REFUSALS] == pb.Reason.keys()[1:]
    assert errors.NoStateDirError.reason == "REASON_NO_STATE_DIR"


def test_only_the_reasons_that_the_manual_names_are_transient_or_undecided():
    transient = {errors.OverloadedError, errors.ShuttingDownError, errors.SessionUnavailableError}
    others = {errors.UnauthenticatedError, errors.CancelledError, errors.DeadlineExceededError}
    assert {error for error in REFUSALS if error.transient} == transient
    assert {error for error in REFUSALS if error.undecided} == transient | others


@pytest.mark.parametrize(
    "error", [errors.BadValueError("nan"), errors.TransportError(grpc.StatusCode.UNAVAILABLE, "")]
)
def test_an_exception_goes_by_its_public_name(error):
    [line] = traceback.format_exception_only(error)
    assert line.startswith(f"rondo.errors.{type(error).__name__}: ")
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_the_manual_has_each_reason_under_its_code():
    section = (ROOT / "docs/api.md").read_text().partition("## Errors")[2].partition("\n## ")[0]
    stated, code = {}, None
    for first, names in re.findall(r"^\| (?:`(\w+)` )?\| (`.*?`) \|", section, re.MULTILINE):
        code = first or code
        stated |= dict.fromkeys(re.findall(r"\w+", names), code)
    assert stated == {reason.name: reason.code for reason in read_reasons(CONTRACT.read_text())}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("REASON_NEW = 1;", "REASON_NEW needs a comment"),
        ("// ABORTED, transeint: a cause.\n  REASON_NEW = 1;", "REASON_NEW needs a comment"),
        ("// ABORTED: a cause.\n  REASON_NEW = 2;", "REASON_NEW must be 1"),
    ],
)
def test_a_malformed_row_stops_the_build(row, complaint):
    with pytest.raises(SystemExit, match=complaint):
        read_reasons(f"enum Reason {{\n  REASON_UNSPECIFIED = 0;\n  {row}\n}}\n")
