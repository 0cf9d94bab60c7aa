"""From a new item's examples on Apache Kafka to its recommendation over HTTP, with a sync each second."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from kafka import KafkaProducer

import monolith_torch as mt
from monolith_torch.live.topics import create_topics
from scripts.services.kafka import Kafka

COMMAND = [sys.executable, "-m", "monolith_torch"]
USERS, ITEMS, TASTES = 2000, 5000, 10
TICK, EVENTS_A_TICK, LIFETIME = 0.1, 200, 20
SHARE = 0.05  # of the purchases of those who have the taste for the newest item
TRIALS, TRIAL_SECONDS = 10, 6


def purchases(random: np.random.Generator, count: int, now: float, newest: str | None) -> pd.DataFrame:
    users = random.integers(USERS, size=count)
    items = (users % TASTES + TASTES * (ITEMS // TASTES * random.random(count) ** 3).astype(int)).astype(str)
    takes_to_it = (users % TASTES == 0) & (random.random(count) < SHARE) & (newest is not None)
    return pd.DataFrame({"user": users, "item": np.where(takes_to_it, str(newest), items), "ts": now})


def main() -> None:
    random = np.random.default_rng(0)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((kafka := Kafka(folder / "kafka")).stop, kill=True)
        kafka.start()
        [topic] = create_topics(kafka.address, "purchases")
        purchases(random, 200_000, time.time(), None).to_parquet(folder / "history.parquet")

        def start(*arguments: str) -> subprocess.Popen:
            line = [*COMMAND, *arguments, f"run_dir={folder / 'run'}"]
            process = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            return process

        data = f"data.path={folder / 'history.parquet'}", "data.ids=user,item", "data.timestamp=ts"
        online = "schedule=online", f"schedule.stream={topic}", "progress=false"
        trainer = start(
            "train", "model=two_tower", f"table.per_feature.item.expire_after={LIFETIME}", *data, *online
        )
        server = start("serve", "port=0").stdout.readline().split()[-1]  # type: ignore[union-attr]
        client = stack.enter_context(httpx.Client(base_url=server, trust_env=False))
        producer = stack.enter_context(KafkaProducer(bootstrap_servers=kafka.address))

        def recommend(**body: object) -> list[list[str]]:
            answer = client.post("/v1/models/monolith:recommend", json=body).json()
            return [list(map(str, items)) for items in answer.get("items", [])]

        began, last_sent, delays, overstay = {}, {}, {}, 0.0
        fans, zero = list(range(0, 20 * TASTES, TASTES)), time.time()
        for tick in itertools.count():
            time.sleep(max(0, zero + tick * TICK - time.time()))
            trial = int((tick * TICK - 30) // TRIAL_SECONDS)  # the first 30 s are for the trainer to start
            if trial >= TRIALS + 5:
                break
            newest = f"new-{trial}" if 0 <= trial < TRIALS else None
            for record in purchases(random, EVENTS_A_TICK, now := time.time(), newest).to_dict("records"):
                producer.send("purchases", json.dumps(record).encode())
                if record["item"] == newest:
                    began.setdefault(newest, now)
                    last_sent[newest] = now
            is_awaited = newest in began.keys() - delays.keys()
            if is_awaited and sum(newest in items for items in recommend(instances=fans)) >= len(fans) / 2:
                delays[newest] = time.time() - began[newest]
            for item in itertools.chain(*recommend(instances=[0], allowed=list(began), k=TRIALS)):
                overstay = max(overstay, time.time() - last_sent[item] - LIFETIME)
        trainer.terminate()
        trainer.wait()
        time.sleep(2)
        expected = mt.load(folder / "run").recommend({"user": range(USERS)})["item"].astype(str)
        is_same = np.ravel(recommend(instances=list(range(USERS)))) == expected
        print(f"In the top 10 of half of its fans: {len(delays)} of {TRIALS} items, after seconds:")
        print(np.sort(list(delays.values())).round(1))
        print(
            f"Last returned {overstay:.1f} s past its lifetime; at the end:",
            recommend(instances=[0], allowed=list(began)),
        )
        print(f"The server and the last snapshot agree in {is_same.sum():,} of {len(is_same):,} places")
