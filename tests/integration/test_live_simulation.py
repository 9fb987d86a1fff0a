"""The short form of benchmarks/simulation.py: the live steps under seeded interleaving, duplication and crashes."""

import pytest
from simulation_checks import check_join_schedule, check_watermark_schedule


@pytest.mark.parametrize("seed", range(8))
def test_joining_run_with_faults_ends_with_results_of_local_replay(seed, tmp_path):
    fault_counts = check_join_schedule(seed, tmp_path)
    assert fault_counts.total() > 0


@pytest.mark.parametrize("seed", range(4))
def test_live_run_with_faults_counts_each_event_once_and_marks_only_wrong_clocks_late(seed):
    check_watermark_schedule(seed)
