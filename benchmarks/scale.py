"""Measures the time and peak memory of whole commands, on logs of up to 60 million events and with 20 policies."""

import shutil

from harness import SPEED_EXPERIMENT, measure_command, parse_options, prepare_speed_workload, print_table


def write_twenty_policy_config(path):
    """Write the speed experiment as a sweep over eight floor risks, and six budgets for each of its two bidders."""
    text = SPEED_EXPERIMENT.replace("risk = 0.2", "risk = [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4]")
    path.write_text(text.replace('"1/8"', '["1/1", "1/2", "1/4", "1/8", "1/16", "1/32"]'))
    return path


def main():
    options = parse_options(__doc__, "scale", events=[2_000_000, 20_000_000, 60_000_000])
    output_directory = options.out / "output"
    rows = []

    def measure_row(title, event_count, command, *arguments):
        shutil.rmtree(output_directory, ignore_errors=True)
        seconds, memory_bytes = measure_command(command, *arguments, "-o", output_directory)
        report_kb = f"{(output_directory / 'report.html').stat().st_size / 1000:.0f}" if command == "run" else ""
        rows.append([title, f"{event_count:,}", f"{seconds:.1f}", f"{memory_bytes / 1e9:.2f}", report_kb])
        print(rows[-1], flush=True)

    for event_count in options.events:
        log, config, model = prepare_speed_workload(options.out, event_count)
        measure_row("`run`", event_count, "run", log, "-c", config, "-m", model)
        if event_count == options.events[0]:
            sweep_config = write_twenty_policy_config(options.out / "twenty.toml")
            measure_row("`run`, 20 policies", event_count, "run", log, "-c", sweep_config, "-m", model)
        if event_count == options.events[-1]:
            measure_row("`train`", event_count, "train", log, "-c", config)
    print_table("Whole commands", ["Command", "Events", "Seconds", "Peak memory (GB)", "Report (kB)"], rows)


if __name__ == "__main__":
    main()
