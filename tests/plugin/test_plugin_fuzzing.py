import re

import pytest

SUITE = """
from torch.utils.data import Sampler

class Padded(Sampler):
    def __init__(self, env, length):
        total = -(-length // env.world_size) * env.world_size
        self.mine = (list(range(length)) * 2)[:total][env.rank :: env.world_size]

    def __iter__(self):
        return iter(self.mine)

def build(env, length: int = 24):
    return Padded(env, length)

def test_named(repro):
    repro.check(build)

def test_closure(repro):
    def local(env, length: int = 24):
        return Padded(env, length)

    repro.check(local)

def test_other():
    assert build
"""


@pytest.mark.slow
def test_the_fuzz_flag_finds_what_the_matrix_misses_and_tokens_replay(pytester, run):
    pytester.makepyfile(SUITE)
    fuzzed = run("--repro-loader-fuzz", "--repro-loader-workers=0")
    assert fuzzed.failed == {"test_named", "test_closure"}
    assert "3 ranks, 0 workers, fork, seed 0, length=1" in fuzzed.failure("test_named")
    named, closure = (re.search(r"rl1\.\S+", fuzzed.failure(test))[0] for test in ("test_named", "test_closure"))
    run(f"--repro-loader-replay={named}").assert_outcomes(failed=1, deselected=3)
    run(f"--repro-loader-replay={closure}").assert_outcomes(failed=1, skipped=1, deselected=1)
    assert "damaged" in run(f"--repro-loader-replay={named[:-4]}").text
