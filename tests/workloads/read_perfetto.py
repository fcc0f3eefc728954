"""Reads a trace with Perfetto's own published schema, and prints what it holds as JSON."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

trace = Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "the trace has fields that the schema lacks"

descriptors = [packet.track_descriptor for packet in trace.packet]
tracks = {track.uuid: track for track in descriptors if track.uuid}
counts, totals, open_slices = Counter(), Counter(), defaultdict(list)
flows, landed, counters = set(), set(), defaultdict(list)
events = (packet for packet in trace.packet if packet.HasField("track_event"))
for packet in sorted(events, key=lambda packet: packet.timestamp):
    event, track = packet.track_event, tracks[packet.track_event.track_uuid]
    flows.update(event.flow_ids)
    landed.update(flows.intersection(event.terminating_flow_ids))
    if event.type == TrackEvent.TYPE_SLICE_END:
        name, start = open_slices[track.uuid].pop()
        totals[name] += packet.timestamp - start
    elif event.type == TrackEvent.TYPE_COUNTER:
        counters[track.name].append(event.counter_value)
    else:
        counts[event.name] += 1
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            open_slices[track.uuid].append((event.name, packet.timestamp))
assert not any(open_slices.values()), "a slice never ends"
pids = [track.process.pid for track in tracks.values() if track.HasField("process")]
found = {"counts": counts, "totals": totals, "flows": len(landed), "counters": counters}
print(json.dumps(found | {"pids": pids}))
