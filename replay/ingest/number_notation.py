"""The decimal mark, thousands separators and currency symbol with which a log writes its numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

CURRENCY_SYMBOLS = "$€£¥₹₽₩₺₪₫฿₴₱₦"
MISSING_NUMBER_MARKERS = ("", "na", "n/a", "#n/a", "null", "none", r"\n", "-")
"""The lower-case strings that mean a missing number. They do not apply to text columns."""

_SYMBOLS_BY_CURRENCY = {"EUR": "€", "GBP": "£", "JPY": "¥", "CNY": "¥", "INR": "₹", "RUB": "₽", "KRW": "₩", "TRY": "₺"}
_SYMBOLS_BY_CURRENCY |= {"ILS": "₪", "VND": "₫", "THB": "฿", "UAH": "₴", "PHP": "₱", "NGN": "₦"}
_SPACES = " \u00a0\u202f"
_GROUP_SEPARATORS = f"{_SPACES}'\u2019"
_DECORATION_PATTERN = re.compile(
    rf"[{_SPACES}]*[{CURRENCY_SYMBOLS}][{_SPACES}]*|(?<=\d)[{_GROUP_SEPARATORS}](?=\d{{3}}(?!\d))"
)
_DECIMAL_PATTERN = r"-?(0{mark}\d+|\d+{mark}(\d\d?|\d{{4,}})|\d{{4,}}{mark}\d+|\d+({group}\d{{3}})+{mark}\d+)([eE].*)?"
_DECIMAL_COMMA_PATTERN = _DECIMAL_PATTERN.format(mark=",", group=r"\.")
_DECIMAL_POINT_PATTERN = _DECIMAL_PATTERN.format(mark=r"\.", group=",")
_AMOUNT_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,14})?([.,]\d+)*([eE][-+]?\d+)?")
_NUMERIC_ID_PATTERN = re.compile(r"0\d+|\d{16,}")
_MIN_NUMERIC_FRACTION = 0.9


class DecimalMark(Enum):
    """How the ambiguous values 1.250 and 1,250 are read, and which unambiguous ones are accepted."""

    UNKNOWN = auto()
    """Like `POINT`, except that 1,250 is not a number."""
    POINT = auto()
    COMMA = auto()
    """Set by `log.decimal`. 1.5 is also accepted, because JSON numbers and computed columns always have a point."""
    INFERRED_COMMA = auto()
    """Inferred from a sample. 1.5 is not a number, because it contradicts the inference."""
    MIXED = auto()
    """Both 1.5 and 1,5 are accepted, and neither 1.250 nor 1,250 is a number."""


@dataclass(frozen=True)
class NumberNotation:
    decimal_mark: DecimalMark = DecimalMark.UNKNOWN
    currency_symbols: str = "$"
    """The symbols that an amount may have. An amount with another symbol is not a number."""

    @property
    def has_plain_floats(self) -> bool:
        """Whether text that is a valid float literal, such as 1.250, can be parsed as that literal."""
        return self.decimal_mark in {DecimalMark.UNKNOWN, DecimalMark.POINT}

    def explain_invalid_number(self, name: str) -> str:
        """Return the rejection reason for a value of `name` that is not a number."""
        symbol_rule = f"the only currency symbol allowed is {self.currency_symbols}"
        symbol_advice = "" if self.currency_symbols == CURRENCY_SYMBOLS else f"; {symbol_rule}"
        return f"{name} is not a number (for one like 1,250 or 1.250 set log.decimal{symbol_advice})"

    def build_sql(self, operand: str) -> str:
        """Return SQL that parses the text `operand` as a DOUBLE: NULL if it is missing, and NaN if it is invalid."""
        symbol, space = f"[{self.currency_symbols}]", f"[{_SPACES}]*"
        bare = rf"regexp_replace({operand}, '^(-?){symbol}{space}|{space}{symbol}$', '\1')"
        separator = f"[{_GROUP_SEPARATORS}]".replace("'", "''")
        is_grouped = rf"regexp_full_match({bare}, '-?[1-9]\d{{0,2}}({separator}\d{{3}})+([.,]\d*)?')"
        ungrouped = f"if({is_grouped}, regexp_replace({bare}, '{separator}', '', 'g'), {bare})"
        markers = ", ".join(f"'{marker}'" for marker in MISSING_NUMBER_MARKERS)
        fallback = f"if({operand} IS NULL OR lower({bare}) IN ({markers}), NULL, 'NaN'::DOUBLE)"
        return f"coalesce({self._build_bare_sql(operand)}, {self._build_bare_sql(ungrouped)}, {fallback})"

    def _build_bare_sql(self, operand: str) -> str:
        """Return SQL that parses a number with no symbol or spaces, and gives NULL if it is invalid."""

        def build_match(pattern: str) -> str:
            return f"regexp_full_match({operand}, '{pattern}')"

        # With no known decimal mark, 1,250 is ambiguous. A fraction or a second comma resolves it.
        suffix = r"(\.\d*)?" if self.decimal_mark is DecimalMark.POINT else r"(\.\d*|,\d{3})"
        has_commas = build_match(rf"-?[1-9]\d{{0,2}}(,\d{{3}})+{suffix}")
        without_commas = f"if({has_commas}, TRY_CAST(replace({operand}, ',', '') AS DOUBLE), NULL)"
        point_sql = f"coalesce(TRY_CAST({operand} AS DOUBLE), {without_commas})"
        has_points = build_match(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
        without_points = f"if({has_points}, replace({operand}, '.', ''), {operand})"
        comma_sql = f"TRY_CAST(replace({without_points}, ',', '.') AS DOUBLE)"
        match self.decimal_mark:
            case DecimalMark.COMMA:
                return comma_sql
            case DecimalMark.INFERRED_COMMA:
                return f"if({build_match(_DECIMAL_POINT_PATTERN)}, NULL, {comma_sql})"
            case DecimalMark.MIXED:
                is_ambiguous = build_match(r"-?[1-9]\d{0,2}[.,]\d{3}")
                return f"if({is_ambiguous}, NULL, coalesce({point_sql}, {comma_sql}))"
            case _:
                return point_sql


def infer_decimal_mark(values: Iterable[str]) -> DecimalMark:
    """Infer the mark from the values that can be read in only one way, such as 1,5 or 0.125 but not 1,250."""
    numbers = [_DECORATION_PATTERN.sub("", value) for value in values]
    has_commas = any(map(re.compile(_DECIMAL_COMMA_PATTERN).fullmatch, numbers))
    has_points = any(map(re.compile(_DECIMAL_POINT_PATTERN).fullmatch, numbers))
    if has_commas:
        return DecimalMark.MIXED if has_points else DecimalMark.INFERRED_COMMA
    return DecimalMark.POINT if has_points else DecimalMark.UNKNOWN


def select_currency_symbol(currency: str | None, values: Iterable[str]) -> str:
    """Return the symbol of `currency`, or else the first symbol in `values`. The default is the dollar sign."""
    if currency is not None:
        return _SYMBOLS_BY_CURRENCY.get(currency, "$")
    match = re.search(f"[{CURRENCY_SYMBOLS}]", "".join(values))
    return match[0] if match else "$"


def is_numeric_sample(values: list[str]) -> bool | None:
    """Return whether a sample of a column holds amounts, or None if all its values are missing.

    Leading zeros and long digit strings indicate ids.
    """
    numbers = [_DECORATION_PATTERN.sub("", value) for value in values if value.lower() not in MISSING_NUMBER_MARKERS]
    if not numbers:
        return None
    if any(map(_NUMERIC_ID_PATTERN.fullmatch, numbers)):
        return False
    amount_count = sum(1 for number in numbers if _AMOUNT_PATTERN.fullmatch(number))
    return amount_count >= _MIN_NUMERIC_FRACTION * len(numbers)
