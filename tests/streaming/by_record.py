"""The reference for the join of files: the topics' joiner, given a file's records one by one."""

import codecs
import json
import math
from contextlib import closing

import pyarrow as pa

from monolith_torch.data.kafka.records import parse_records
from monolith_torch.streaming.events import Message, to_dead_letter
from monolith_torch.streaming.inferred_schema import InferredSchema
from monolith_torch.streaming.joiner.labeller import Labeller
from monolith_torch.streaming.joiner.messages import ACTIONS, FEATURES
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.window import JoinProgress, WindowJoin


class JoinByRecord:
    """`examples` and `dead_letters` are lines of JSON."""

    def __init__(self, feature_log, action_log, window, labels, combine=None, no_action=None, **others):
        self.labeller, self.schema = Labeller(labels, combine, no_action), InferredSchema()
        self.counts, spec = JoinCounts(), JoinSpec(window, self.labeller, **others)
        with closing(SpillStore(feature_log.parent)) as store:
            join = WindowJoin(spec, TimerMap(store), self.counts, JoinProgress())
            join.sources = [str(feature_log), str(action_log)]
            self.schema.observe(_add(join, FEATURES, feature_log))
            self.schema.observe([{"request_id": None, "timestamp": None}])
            self.schema.observe([*self.labeller.samples(), {"negative_rate": 1.0, "label_delay": 1.0}])
            self.schema.observe(self.labeller.samples(_add(join, ACTIONS, action_log)))
            assert join.close(math.inf, 10**9)
            output = join.take()
        self.examples = [example for _, example in output.examples]
        self.dead_letters = output.dead_letters

    def table(self) -> pa.Table:
        """The examples that fit one schema. The others become malformed."""
        table, misfits = self.schema.tabulate(parse_records(self.examples)[0])
        for row, reason in misfits.items():
            self.counts.examples -= 1
            self.counts.positives -= self.labeller.are_positive([json.loads(self.examples[row])])[0]
            self.counts.malformed += 1
            self.dead_letters.append(
                to_dead_letter("malformed", reason, "features", None, self.examples[row])
            )
        return table


def _add(join, side, path):
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in path.read_bytes().split(b"\n"))
    events, _ = join.add(side, [Message(number, None, line) for number, line in enumerate(lines, 1) if line])
    return [record for _, record, _ in events]
