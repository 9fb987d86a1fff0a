"""Finds the columns that a user's SQL expression reads, and those that it uses as numbers or as text.

The syntax tree is DuckDB's own, so this module depends on DuckDB's node names. `sqlglot` would avoid that, but it
takes 0.2 s to import, and it accepts as SQL some column names that DuckDB does not, such as `ad unit` and `order`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Set
from functools import cache
from typing import Any, Literal

import duckdb

from bidreplay.replay.ingest.database import connect_database

type _Node = dict[str, Any]
type _ValueType = Literal["number", "text"]

_NUMERIC_FUNCTIONS = {
    *("+", "-", "*", "/", "%", "^", "//", "**"),
    *("abs", "ceil", "exp", "floor", "greatest", "least", "ln", "pow", "round", "sqrt", "to_timestamp"),
    *("cbrt", "ceiling", "log", "log10", "log2", "power", "round_even", "sign", "trunc"),
}
_TEXT_FUNCTIONS = {
    *("~~", "!~~", "~~*", "!~~*", "~~~", "||", "concat", "concat_ws", "contains", "ends_with", "starts_with"),
    *("lower", "upper", "len", "length", "left", "right", "lpad", "rpad", "trim", "ltrim", "rtrim", "replace"),
    *("regexp_extract", "regexp_full_match", "regexp_matches", "regexp_replace", "split_part", "string_split"),
    *("strptime", "try_strptime", "substr", "substring", "translate", "md5"),
}
_VARIADIC_TEXT_FUNCTIONS = {"||", "concat", "concat_ws", "contains", "ends_with", "starts_with"}
"""The other text functions take text only as their first argument, or take their other text as a constant."""
_EQUALITY_OPERATORS = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN"}
_SIZE_ARGUMENTS = {
    **dict.fromkeys(("range", "generate_series"), slice(0, None)),
    **dict.fromkeys(("repeat", "lpad", "rpad", "list_resize", "array_resize", "bitstring"), slice(1, 2)),
}
"""The arguments that set the size of a function's result. DuckDB's memory limit does not cover such results."""
_MAX_GENERATED_SIZE = 100
_LITERAL_TYPES: dict[str, _ValueType] = {"STRING": "text", "INTEGER": "number", "NUMERIC": "number"}
_FORBIDDEN_NODE_CLASSES = {"SUBQUERY", "WINDOW", "STAR"}


def find_referenced_columns(expression: str) -> frozenset[str]:
    """Return the lower-case names of the columns that `expression` reads.

    Raises:
        ValueError: `expression` is not a single expression over the columns of one row.
    """
    return frozenset(_get_column_names(_parse_expression(expression)))


def find_numeric_operands(expression: str, numeric_columns: Set[str]) -> set[str]:
    """Return the columns that `expression` uses as numbers.

    A column is used as a number if it is an operand of arithmetic, if it is an alternative to a number in a
    conditional, or if it is in a comparison that has no string literal and that orders its operands or includes a
    number or one of `numeric_columns`.
    """
    numeric_operands: set[str] = set()
    for node in _parse_expression(expression):
        results = _find_result_nodes(node)
        if len(results) > 1 and "number" in map(_infer_type, results):
            numeric_operands |= _get_column_names(results)
        operands = [result for operand in _get_operands(node) for result in _find_result_nodes(operand)]
        if _infer_type(node) == "number" or _is_numeric_comparison(node, operands, numeric_columns):
            numeric_operands |= _get_column_names(operands)
    return numeric_operands


def find_text_operands(expression: str) -> set[str]:
    """Return the columns that `expression` passes to a text function, casts to text or equates with a word."""
    text_nodes = []
    for node in _parse_expression(expression):
        operands = _get_operands(node)
        function_name = node.get("function_name")
        if function_name in _TEXT_FUNCTIONS:
            text_nodes += operands if function_name in _VARIADIC_TEXT_FUNCTIONS else operands[:1]
        elif node.get("class") == "CAST" and node["type_expr"].get("type_name", "").upper() in {"VARCHAR", "TEXT"}:
            text_nodes.append(node["child"])
        elif node.get("type") in _EQUALITY_OPERATORS and any(map(_is_word_literal, operands)):
            text_nodes += operands
    return _get_column_names(result for node in text_nodes for result in _find_result_nodes(node))


def _is_word_literal(node: _Node) -> bool:
    return _infer_type(node) == "text" and not re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", node["literal"]["text"])


def _is_numeric_comparison(node: _Node, operands: list[_Node], numeric_columns: Set[str]) -> bool:
    operator = str(node.get("type"))
    is_comparison = node.get("class") in {"COMPARISON", "BETWEEN"} or operator in {"COMPARE_IN", "COMPARE_NOT_IN"}
    operand_types = set(map(_infer_type, operands))
    if not is_comparison or "text" in operand_types:
        return False
    is_ordering = any(keyword in operator for keyword in ("GREATER", "LESS", "BETWEEN"))
    return is_ordering or "number" in operand_types or not _get_column_names(operands).isdisjoint(numeric_columns)


def _get_operands(node: _Node) -> list[_Node]:
    arguments = node.get("arguments") or node.get("children") or []
    operands = [argument.get("expression", argument) for argument in arguments]
    return operands + [node[key] for key in ("left", "right", "input", "lower", "upper") if key in node]


def _find_result_nodes(node: _Node) -> list[_Node]:
    """Return the nodes whose value `node` can take: the branches of a conditional, or else `node` itself."""
    if node.get("class") == "CASE":
        branches = [node["else_expr"], *(check["then_expr"] for check in node["case_checks"])]
    elif node.get("type") == "OPERATOR_COALESCE" or node.get("function_name") in {"nullif", "ifnull"}:
        branches = _get_operands(node)
    elif node.get("function_name") == "if":
        branches = _get_operands(node)[1:]
    else:
        return [node] if "class" in node else []
    return [result for branch in branches for result in _find_result_nodes(branch)]


def _infer_type(node: _Node) -> _ValueType | None:
    if node.get("class") == "CONSTANT":
        return _LITERAL_TYPES.get(node.get("literal", {}).get("kind"))
    return "number" if node.get("function_name") in _NUMERIC_FUNCTIONS else None


def _get_column_names(nodes: Iterable[_Node]) -> set[str]:
    return {str(node["column_names"][0]).lower() for node in nodes if node.get("class") == "COLUMN_REF"}


@cache
def _get_parser_database() -> duckdb.DuckDBPyConnection:
    """Opening a database takes 20 ms, and an experiment can have hundreds of expressions."""
    return connect_database(threads="1")


@cache
def _parse_expression(expression: str) -> list[_Node]:
    """Return every node of the syntax tree."""
    with _get_parser_database().cursor() as database:
        # The newline ends any trailing SQL comment.
        [(tree_json,)] = database.execute("SELECT json_serialize_sql(?)", [f"SELECT ({expression}\n)"]).fetchall()
    tree = json.loads(tree_json)
    if tree["error"]:
        raise ValueError(tree["error_message"])
    nodes = list(_walk_tree(tree))
    if len(tree["statements"]) > 1 or any(node.get("class") in _FORBIDDEN_NODE_CLASSES for node in nodes):
        raise ValueError("it must be one expression over the columns of a single row")
    _check_generated_sizes(nodes)
    return nodes


def _check_generated_sizes(nodes: list[_Node]) -> None:
    for node in nodes:
        if (function_name := node.get("function_name")) not in _SIZE_ARGUMENTS:
            continue
        operands = _get_operands(node)
        sizes = [size.get("literal", {}).get("text", "") for size in operands[_SIZE_ARGUMENTS[function_name]]]
        is_nested = any(child.get("function_name") in _SIZE_ARGUMENTS for child in _walk_tree(operands))
        if is_nested or not all(size.isdecimal() and int(size) <= _MAX_GENERATED_SIZE for size in sizes):
            raise ValueError(
                f"to limit memory, {function_name} needs a constant size of at most {_MAX_GENERATED_SIZE}, "
                "and must not contain another such function"
            )


def _walk_tree(tree: Any) -> Iterator[_Node]:
    if isinstance(tree, dict):
        yield tree
        for child in tree.values():
            yield from _walk_tree(child)
    elif isinstance(tree, list):
        for child in tree:
            yield from _walk_tree(child)
