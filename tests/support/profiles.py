"""SGLang's own profiler, as steps of driver.py."""

import gzip
import json
from collections import Counter


def around(calls, folder, activities):
    start = {"output_dir": str(folder), "activities": activities, "with_stack": False}
    return [["start_profile", start], *calls, ["stop_profile", {}]]


def events(folder):
    """How often each operator and kernel ran, in all ranks together."""
    traces = [json.loads(gzip.decompress(file.read_bytes())) for file in folder.glob("*.json.gz")]
    assert traces
    return Counter(event["name"] for trace in traces for event in trace["traceEvents"])
