"""Measures floor policies and exported rules on the iPinYou week: trained on June 6 to 11, and replayed on June 12."""

import shutil

from harness import find_week_logs, parse_options, print_table

from bidreplay import replay

RISKS = [0.1, 0.2, 0.3]
FLOORS = {
    "hazard": {"policy": "hazard", "risk": RISKS},
    "qd-cox": {"policy": "qd-cox", "risk": RISKS},
    "quantile": {"policy": "quantile", "by": ["slot"], "risk": RISKS},
}
EXPORTED_FLOOR = "hazard[risk=0.2]"


def format_metrics(metrics):
    return "{picp:.3f} / {corp:.1f} / {captured:.2f}".format(**metrics)


def main():
    directory = parse_options(__doc__, "real_logs").out
    training_days, test_day = find_week_logs()
    model = directory / "model"
    if not model.exists():
        replay.train(training_days, {"floors": FLOORS}, out=model)
    rules_path = directory / "floors.json"
    if not rules_path.exists():
        replay.export(training_days, model=model, floor=EXPORTED_FLOOR, out=rules_path)
    shutil.rmtree(directory / "run", ignore_errors=True)
    experiment = {"floors": FLOORS | {"rules": {"policy": "prebid", "file": str(rules_path)}}}
    metrics = replay.run(test_day, experiment, model, out=directory / "run")["floors"]

    rows = [[f"`{name}`", *(format_metrics(metrics[f"{name}[risk={risk}]"]) for risk in RISKS)] for name in FLOORS]
    print_table("June 12: PICP / CORP / captured", ["Policy", *(f"Risk {risk}" for risk in RISKS)], rows)
    captured_ratio = metrics["rules"]["captured"] / metrics[EXPORTED_FLOOR]["captured"]
    print(f"\nRules exported from {EXPORTED_FLOOR}: {format_metrics(metrics['rules'])}.")
    print(f"They capture {captured_ratio:.1%} of what that policy does.")


if __name__ == "__main__":
    main()
