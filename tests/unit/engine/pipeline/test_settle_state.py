from bidreplay.engine.pipeline.settle_state import SettlementState


def test_activate_revision_keeps_one_price_drift_for_each_model():
    state = SettlementState()
    state.price_drift.shift = 0.5  # A checkpoint of state format 1 has a drift, but no revision.
    shifts = []
    for revision_id in (1, 2, 1, 2):
        state.activate_revision(revision_id)
        shifts.append(state.price_drift.shift)
        state.price_drift.shift += revision_id
    assert shifts == [0.5, 0, 1.5, 2]
