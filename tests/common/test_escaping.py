import pytest

from utl.common.escaping import escape_formula, to_csv


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "@SUM(A1)", "-A1", "-1+1", " =1", "\t=1"])
def test_formula_gets_an_apostrophe(cell):
    assert escape_formula(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["", "t-shirt", "-", "-1", "-3.50", "-3,5", "a=b", "two\nlines"])
def test_text_and_negative_numbers_are_unchanged(cell):
    assert escape_formula(cell) == cell


def test_csv_escapes_formulas_and_control_characters():
    assert to_csv([["=A1", -2.5], ["a,b", "\x1b[0m"]]) == '\'=A1,-2.5\n"a,b",\\x1b[0m'
