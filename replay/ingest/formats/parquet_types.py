"""Converts Parquet's nested and binary types to the flat columns that the other formats give."""

import uuid
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.replay.ingest.parsers import Column, cast_to_string


def flatten_column(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """Yield the dotted name and the values of each field. A list of structs contributes its first element."""
    if pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from flatten_column(f"{name}.{field.name}", child)
    elif _is_list(column.type) and pa.types.is_struct(column.type.value_type):
        first_elements = pc.list_element(pc.list_slice(column, 0, 1, return_fixed_size_list=True), 0)
        yield from flatten_column(f"{name}.0", first_elements)
    else:
        yield name, column


def is_flat_list(data_type: pa.DataType) -> bool:
    return _is_list(data_type) and not pa.types.is_nested(data_type.value_type)


def normalize_type(column: Column, encoding: str) -> Column:
    """Convert dictionaries, lists, maps, UUIDs, bytes and every text type to `string`. Empty text is null."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return normalize_type(column.cast(data_type.value_type), encoding)
    if data_type == pa.uuid():
        values = column.cast(data_type.storage_type).to_pylist()
        return pa.chunked_array([[value and str(uuid.UUID(bytes=value)) for value in values]], pa.string())
    if isinstance(data_type, pa.BaseExtensionType):
        return normalize_type(column.cast(data_type.storage_type), encoding)
    if is_flat_list(data_type):
        column = _join_elements(column, encoding)
    elif pa.types.is_nested(data_type):
        column = pa.chunked_array([cast_to_string(column)])
    elif data_type in {pa.binary(), pa.large_binary(), pa.binary_view()} or pa.types.is_fixed_size_binary(data_type):
        column = pa.chunked_array([[_decode_bytes(value, encoding) for value in column.to_pylist()]], pa.string())
    elif data_type not in {pa.string(), pa.large_string(), pa.string_view(), pa.null()}:
        return column
    strings = column.cast(pa.string())
    is_empty = pc.equal(strings, "")
    return pc.if_else(is_empty, None, strings) if pc.any(is_empty).as_py() else strings


def _is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def _join_elements(column: Column, encoding: str) -> Column:
    lists = column.cast(pa.list_(column.type.value_type)).combine_chunks()
    elements = normalize_type(pa.chunked_array([lists.values]), encoding).cast(pa.string()).combine_chunks()
    text_lists = pa.ListArray.from_arrays(lists.offsets, elements.fill_null(""))
    return pa.chunked_array([pc.if_else(lists.is_valid(), pc.binary_join(text_lists, ","), None)])


def _decode_bytes(value: bytes | None, encoding: str) -> str | None:
    """Hive and Impala store text as bytes. A value that is not text, such as a hash, becomes hexadecimal."""
    if value is None:
        return None
    try:
        return value.decode(encoding)
    except UnicodeError:
        return value.hex()
