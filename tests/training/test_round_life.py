from tests.support.stand_in import StandIn


def test_a_round_trains_then_sits_beside_its_bare_student(owner):
    round = owner.train()
    assert owner.round(round)["reason"] == "No machine has joined yet."
    StandIn(owner).work()
    shown = owner.round(round)
    assert (shown["state"], shown["baseline_score"], shown["score"], shown["verdict"]) == (
        "done",
        0,
        1,
        "better",
    )
    assert "100.0%" in owner.page(round.get_absolute_url())
