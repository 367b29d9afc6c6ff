"""Parsing of one text cell as a number, with its thousands separators, currency, percent sign or accounting sign."""

import math
import re
from typing import NamedTuple

SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", "?", *SPREADSHEET_ERRORS}
# Spreadsheets translate the boolean literals: these are English, German and French.
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}

# Units other than currencies. Error messages print them.
PERCENT_UNIT = "%"
BOOLEAN_UNIT = "true or false"

# East Asian keyboards type full-width characters, whose code points are the ASCII ones plus this offset.
FULL_WIDTH_OFFSET = 0xFEE0
ASCII_TRANSLATION = {code + FULL_WIDTH_OFFSET: chr(code) for code in range(ord("!"), ord("~"))}
ASCII_TRANSLATION[ord("\N{MINUS SIGN}")] = "-"

# For each decimal mark, the mark that separates thousands. Spaces and apostrophes separate thousands with either.
THOUSANDS_MARKS = {".": ",", ",": "."}
GROUPED_NUMBER_PATTERNS = {
    decimal_mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{thousands_mark}\s'’]\d{{3}})+([{decimal_mark}]\d*)?")
    for decimal_mark, thousands_mark in THOUSANDS_MARKS.items()
}

CURRENCY_REGEX = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|kr\.?|zł|Kč"
# Digits with a unit before or after them. The characters of the sign may be on either side of the unit.
AMOUNT_PATTERN = re.compile(
    rf"(?P<sign1>[-+(\s]*)(?P<prefix_unit>{CURRENCY_REGEX})?(?P<sign2>[-+(\s]*)"
    r"(?P<digits>[.,]?\d([\d.,\s'’]*\d)?)"
    rf"(?P<sign3>[-)\s]*)(?P<suffix_unit>%|{CURRENCY_REGEX})?(?P<sign4>[-)\s]*)"
)
# Accounting formats write a negative amount as `(3.20)` or `3.20-`, and zero as `$ -`.
AMOUNT_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
ACCOUNTING_ZERO_PATTERN = re.compile(rf"({CURRENCY_REGEX})\s*-|-\s*({CURRENCY_REGEX})")


class ParsedCell(NamedTuple):
    """The result of `parse_cell`.

    Attributes:
        value: The number, NaN for a missing value, or None if the cell is not a number.
        unit: A currency, `PERCENT_UNIT`, `BOOLEAN_UNIT`, or the empty string for a plain number.
    """

    value: float | None
    unit: str = ""


def parse_cell(cell: str, decimal_mark: str) -> ParsedCell:
    """Parse `cell` as a number whose `decimal_mark` is `"."` or `","`.

    >>> parse_cell("($1,203.20)", ".")
    ParsedCell(value=-1203.2, unit='$')
    >>> parse_cell("12,5%", ",")
    ParsedCell(value=0.125, unit='%')
    """
    text = cell.strip()
    if not text.isascii():
        text = text.translate(ASCII_TRANSLATION)
    if text.lower() in MISSING_VALUES:
        return ParsedCell(math.nan)

    value = _parse_plain_number(text, decimal_mark)
    if value is not None:
        return ParsedCell(value)
    if text.lower() in BOOLEAN_VALUES:
        return ParsedCell(BOOLEAN_VALUES[text.lower()], BOOLEAN_UNIT)
    return _parse_amount(text, decimal_mark)


def guess_number(cell: str) -> float | None:
    """Return the value of `cell` with a decimal point, or else with a decimal comma, or else None.

    This suffices to detect a layout but not to read data, because it takes `1,234` for 1234 in every file.
    """
    value = parse_cell(cell, ".").value
    return parse_cell(cell, ",").value if value is None else value


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or spells a missing value, such as `N/A`."""
    return cell.strip().lower() in MISSING_VALUES


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark. A missing value is not a number."""
    return not is_missing(cell) and guess_number(cell) is not None


def _parse_amount(text: str, decimal_mark: str) -> ParsedCell:
    """Parse a number that has a currency, a percent sign or an accounting sign."""
    if match := ACCOUNTING_ZERO_PATTERN.fullmatch(text):
        return ParsedCell(0.0, match[1] or match[2])

    match = AMOUNT_PATTERN.fullmatch(text)
    if not match or (match["prefix_unit"] and match["suffix_unit"]):
        return ParsedCell(None)

    sign_characters = "".join(match.group("sign1", "sign2", "sign3", "sign4"))
    sign = AMOUNT_SIGNS.get("".join(sign_characters.split()))
    if sign is None:
        return ParsedCell(None)

    unit = match["prefix_unit"] or match["suffix_unit"] or ""
    # 12.5% is 0.125, as in a workbook. An exponent avoids the rounding error of a division by 100.
    exponent = "e-2" if unit == PERCENT_UNIT else ""
    return ParsedCell(_parse_plain_number(sign + match["digits"], decimal_mark, exponent), unit)


def _parse_plain_number(text: str, decimal_mark: str, exponent: str = "") -> float | None:
    if GROUPED_NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal_mark}]", "", text)
    # float() accepts underscores, and would read the label 2020_01 as 202001.
    if THOUSANDS_MARKS[decimal_mark] in text or "_" in text:
        return None
    try:
        return float(text.replace(",", ".") + exponent)
    except ValueError:
        return None
