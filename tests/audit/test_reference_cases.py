"""The cases with known answers in the reference material, where that is at hand."""

import json
import re

import pytest

pytestmark = pytest.mark.slow
PARTS = 2  # of each file, so that workers can share them


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("answers", ["expected.json", "expected-noisy.json"])
def test_known_answers(audit, shared, answers, part):
    folder = shared / "cases/resume"
    for key, expected in list(json.loads((folder / answers).read_text()).items())[part::PARTS]:
        words = ["--script", folder / "train.py", "--fault", *key.split()]
        result = audit("with_run_noise.py", words=words)
        confirmed = [each for each in result.culprits if each.confirmed]
        found = {
            "verdict": result.verdict,
            "restored": result.restored,
            "carriers": sorted({each.carrier for each in confirmed}),
            "stage": confirmed[0].stage if confirmed else None,
        }
        if pattern := expected.pop("path", None):
            assert any(re.search(pattern, each.path) for each in confirmed), key
        assert {name: found[name] for name in expected} == expected, key
