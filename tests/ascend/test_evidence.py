import json

import pytest

from harness.engines.detect import open_engine
from harness.engines.evidence import Evidence
from harness.errors import HarnessError
from harness.platforms.platform import Options
from tests.evidence import LIMITS, REPORT


def test_a_report_reaches_the_record_as_the_worker_wrote_it():
    assert json.dumps(Evidence.parse(REPORT).as_dict()) == json.dumps(REPORT)
    newer = REPORT | {"added": [1], "limits": LIMITS | {"added": None}}
    assert Evidence.parse(newer).as_dict() == newer


def test_a_field_that_cannot_be_read_is_named_with_its_worker():
    with pytest.raises(HarnessError, match=r"`limits\.block_size` in the report of DP rank 0, worker 3"):
        Evidence.parse(REPORT | {"rank": 3, "limits": LIMITS | {"block_size": None}})


def test_two_engines_share_one_platform():
    ours = open_engine(Options(release="0.23.0", soc="a3"))
    other = open_engine(Options(release="0.11.0"), ours.platform)
    assert other.describe() == {"vllm-ascend": "0.11.0", "soc": "a3"}
