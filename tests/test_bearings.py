import math
from dataclasses import replace

import msgspec
import pytest

from mskacnn.bearings import Bearing
from mskacnn.errors import UsageError

GEOMETRY = Bearing.named("6205")


@pytest.mark.parametrize("ball", [None, 2.3567, 4.7135])
def test_a_data_sheet_gives_the_orders_of_the_geometry(ball):
    bearing = Bearing.from_orders(3.585, 5.415, ball)
    assert bearing.balls == 9
    assert bearing.fault_orders == pytest.approx(GEOMETRY.fault_orders, rel=1e-3)
    assert "3.585" in bearing.describe()


def test_a_rotating_outer_ring_moves_only_the_cage():
    bearing = replace(GEOMETRY, outer_ring_turns=True)
    assert bearing.fault_orders == pytest.approx(GEOMETRY.fault_orders | {"ball_mixing": 1 - GEOMETRY.cage_order})
    assert (bearing.rotating_race, bearing.stationary_race) == ("outer_race", "inner_race")


@pytest.mark.parametrize(
    "orders", [(5.415, 3.585), (107.4, 162.2), (3.585, 4.9), (0, 9), (math.nan, 5), (math.inf, 5), (3.585, 5.415, -1)]
)
def test_impossible_orders_are_refused(orders):
    with pytest.raises(UsageError, match="fit no bearing"):
        Bearing.from_orders(*orders)


def test_json_round_trips_and_the_format_1_form_decodes():
    old = b'{"balls": 9, "ball_mm": 7.94, "pitch_mm": 39.04, "contact_angle_deg": 0.0}'
    assert msgspec.json.decode(old, type=Bearing) == GEOMETRY
    sheet = Bearing.from_orders(7.092, 8.908, 4.198, rollers=True, outer_ring_turns=True)
    assert msgspec.json.decode(msgspec.json.encode(sheet), type=Bearing) == sheet


@pytest.mark.parametrize(
    ("name", "cage", "outer", "inner"),
    [("6205", 0.3983, 3.585, 5.415), ("6203", 0.3816, 3.053, 4.947), ("6202", 0.3730, 2.611, 4.389)],
)
def test_fault_orders_match_the_published_ones(name, cage, outer, inner):
    orders = Bearing.named(name).fault_orders
    assert [orders["ball_mixing"], orders["outer_race"], orders["inner_race"]] == pytest.approx(
        [cage, outer, inner], abs=1e-3
    )


def test_a_damaged_ball_strikes_twice_per_spin():
    assert Bearing.named("6205").fault_orders["ball"] == pytest.approx(4.7135, abs=1e-3)


@pytest.mark.parametrize("geometry", [(9, 39.04, 7.94), (2, 7.94, 39.04), (30, 7.94, 39.04), (9, float("nan"), 39.0)])
def test_impossible_geometry_is_refused(geometry):
    with pytest.raises(UsageError, match="not a bearing"):
        Bearing(*geometry)
