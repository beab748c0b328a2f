import subprocess
import sys

import pytest

from repro_loader import UsageError
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Delays, Position, Resume, ResumeOn
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.token import Replay


@pytest.mark.parametrize("ranks", ["1,2", " 1, 2, ", "1 2", [1, 2], ("1", "2"), range(1, 3), ["1,2", "2"]])
def test_a_list_may_be_typed_in_any_usual_way(ranks):
    assert Options.parse({"ranks": ranks}).ranks == (1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2}, "unknown option 'rank'; did you mean 'ranks'"),
        ({"ranks": 0}, "ranks: expected a whole number from 1 to 64, got 0"),
        ({"ranks": []}, "ranks: expected at least one value"),
        ({"workers": 1.5}, "got 1.5"),
        ({"seed": True}, "got True"),
        ({"timeout": "nan"}, "positive number of seconds"),
        ({"allow": "shard-overlaps"}, "did you mean 'shard-overlap'"),
        ({"strict": "no"}, "expected true or false"),
        ({"ranks": 3, "replicas": 2}, "3 is not a multiple of replicas=2"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        Options.parse(options)


REPLAY = Replay(
    "resume-mismatch",
    ("data/load er.py:build",),
    {"key": "id"},
    (Scenario(2, 3, params=(("n", 5),)).plus(Delays("jitter", 1), Resume((Position(0, 2),)), ResumeOn(1, 0)),),
)


STORED = (
    "rl1.ePkXTsooQw4bSHrRBQZoLkgNauiAgkQ_Jz8xRSG1CFfQZKdWAo3JTFEixvfGRLkYkbBgqcgQaCdyyjaKhQvE5-cBxQzBCQ2R"
    "DYBiSqZKtUDPAgAb0E2t"
)


def test_a_token_survives_a_wrapping_terminal():
    token = REPLAY.encode()
    assert Replay.decode(f" {token[:30]}\n{token[30:]}\n") == REPLAY


def test_tokens_of_format_1_open():
    assert Replay.decode(STORED) == REPLAY
    token = (
        "rl1.eNotTssOgjAQ_Jc9V1C89VcMIbVdoEF2m90SNYR_d43eZibz2mHMlDJN4CFt5ZFjqHiSQIlXQlVwUINMWBX8DZqm1TkIpjaylE1boWmIXDKm"
        "IVPl4cmyoGhT3v4uvCBB74BLzUxWsB8ONCIFyfzt28GGFkMXB_8k-M48Nlnt0GiaHVDEBP7sAAvH-WdZw2u4hxpnNH7tjv74AMBRRoQ"
    )
    assert Replay.decode(token).scenarios == (Scenario(1, 2).but(max_batches=32),)


@pytest.mark.parametrize("damage", [lambda t: t[:-3], lambda t: t[:20] + t[21:], lambda t: "rl1.", lambda t: t[1:]])
def test_a_damaged_token_is_a_clear_error(damage):
    with pytest.raises(UsageError, match="token"):
        Replay.decode(damage(REPLAY.encode()))


def test_the_marker_needs_no_library_and_the_host_no_torch():
    code = (
        "import pickle, sys, repro_loader\n"
        "with pickle.loads(pickle.dumps(repro_loader.section('a'))): assert 'repro_loader.launch' not in sys.modules\n"
        "assert 'numpy' not in sys.modules\n"
        "import repro_loader.cli; print(sorted({'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
