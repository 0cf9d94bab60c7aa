"""One of two ranks of a user's own program: `python own_loop.py RANK FOLDER TRANSPORT BACKEND`."""

import dataclasses
import sys

import pandas as pd
import pytest
import torch
import torch.distributed as dist

import monolith_torch as mt

rank, folder, transport, backend = int(sys.argv[1]), *sys.argv[2:]
device = f"cuda:{rank}" if backend == "nccl" else "cpu"
dist.init_process_group(backend, f"file://{folder}/meeting", rank=rank, world_size=2)
torch.manual_seed(rank)
# 63 splits of 32 rows, so the first worker has one batch more.
data = mt.data.synthetic(2048 - 32)
ranker, table = mt.models.DeepFM(data.features, 4), mt.DynamicEmbedding(1, init="zeros")
plain = torch.nn.Sequential(table, torch.nn.Linear(1, 1)).to(device)
torch.nn.init.ones_(plain[1].weight)

with mt.local_cluster(plain, servers=2, transport=transport):
    # Only a GPU could give DDP a tensor that "cuda:gloo" takes.
    replicated = plain if backend == "cuda:gloo" else torch.nn.parallel.DistributedDataParallel(plain)
    optimizer = mt.optim.SGD(mt.sparse_parameters(plain), lr=1.0)
    for _ in range(50):
        plain.zero_grad()
        ((1 + 9 * rank) * replicated(torch.tensor([7, rank]))).sum().backward()
        optimizer.step()

with mt.local_cluster(ranker, transport=transport):
    options = {"batch_size": 32, "clip_norm": 1.0, "device": device, "progress": False}
    trainer = mt.Trainer(ranker, group=dist.group.WORLD, **options).fit(data)
    # Users and segments are cut across the workers.
    test = data.with_features(dataclasses.replace(data.features, group="user_id")).shuffled().head(900)
    shared = trainer.evaluate(test, by="item_id")
alone = mt.Trainer(ranker, **options).evaluate(test, by="item_id")
assert shared.overall["gauc"] and shared.overall == pytest.approx(alone.overall)
pd.testing.assert_frame_equal(shared.to_frame(), alone.to_frame())

result = {
    "rows": table(torch.tensor([0, 1, 7])).flatten().tolist(),
    "dense": [parameter.tolist() for parameter in mt.dense_parameters(ranker)],
    "unseen": ranker.tables.train()(dict.fromkeys(ranker.tables, torch.tensor([-5]))).concat().tolist(),
    "examples": trainer.metrics["examples"],
}
torch.save(result, f"{folder}/{rank}.pt")
