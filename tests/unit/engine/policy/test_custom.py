"""Errors in custom policy classes."""

import pytest
from helpers import replay_text, write_file

from bidreplay.replay import InputError


@pytest.mark.parametrize(
    ("class_body", "expected_message"),
    [
        ("def floors(self, events, state): return 1 / 0", r"failed at .*line 3: ZeroDivisionError"),
        ("def floors(self, events, state): return [1, 2, 3]", r"ValueError: .*shape \(2,\), got shape \(3,\)"),
        ("def floors(self, events, state): return float('nan')", "finite, non-negative"),
        ("def floors(self, events, state): return events['size']", "name it in the policy's columns"),
        ("def __init__(self, required_argument): pass", "required_argument"),
        ("pass", "define floors"),
        ("def start(self): return {1, 2}", "not JSON serializable"),
        ("pass\nFaultyFloor = dict", "must be a subclass"),
        ("this is not Python!", "SyntaxError"),
    ],
)
def test_error_in_custom_policy_names_the_class_and_the_cause(class_body, expected_message):
    source = f"from bidreplay.engine import own\nclass FaultyFloor(own.Floor):\n    {class_body}\n"
    write_file("faulty.py", source)
    policy = "faulty:FaultyFloor"
    with pytest.raises(InputError, match=f"the policy {policy} .*{expected_message}"):
        replay_text("price,size\n1,a\n2,b\n", {"floors": {"a": {"policy": policy}}})
