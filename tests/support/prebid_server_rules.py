"""The conditions under which Prebid Server, with its default configuration, applies a fetched floors file in full.

They restate the checks in `floors/fetcher.go` and `floors/validate.go` of Prebid Server 4.
"""

import json

FIELDS = {
    *("siteDomain", "pubDomain", "domain", "bundle", "channel", "mediaType"),
    *("size", "gptSlot", "adUnitCode", "country", "deviceType"),
}


def is_integer_between(value, low, high):
    return type(value) is int and low <= value <= high


def find_violations(content):
    """Return the names of the conditions that the bytes of a floors file violate."""
    data = json.loads(content)
    results = [
        ("file size", len(content) <= 100 * 1024),
        ("model groups", bool(data.get("modelGroups"))),
        ("schema version", data.get("floorsSchemaVersion", 2) == 2),
        ("skip rate", is_integer_between(data.get("skipRate", 0), 0, 100)),
        ("fetch data rate", is_integer_between(data.get("useFetchDataRate", 100), 0, 100)),
    ]
    for group in data.get("modelGroups", []):
        fields, values = group["schema"]["fields"], group["values"]
        delimiter = group["schema"].get("delimiter", "|")
        results += [
            ("rule count", 1 <= len(values) <= 100),
            ("field count", 1 <= len(fields) <= 3),
            ("field names", FIELDS.issuperset(fields)),
            ("rule keys", all(len(key.split(delimiter)) == len(fields) for key in values)),
            ("rule floors", all(type(floor) in {int, float} for floor in values.values())),
            ("model weight", is_integer_between(group.get("modelWeight", 1), 1, 100)),
            ("group skip rate", is_integer_between(group.get("skipRate", 0), 0, 100)),
            ("default", group.get("default", 0) >= 0),
        ]
    return [name for name, is_met in results if not is_met]
